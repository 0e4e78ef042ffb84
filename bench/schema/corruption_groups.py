"""The customary names, order and groups of Hendrycks and Dietterich's corruptions."""

_FAMILIES = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "weather": ("snow", "frost", "fog", "brightness"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
}
BENCHMARK = tuple(name for family in _FAMILIES.values() for name in family)
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")  # for validation, so never part of `all`
GROUPS: dict[str, tuple[str, ...]] = {**_FAMILIES, "extra": EXTRA, "all": BENCHMARK}


def expand(names: list[str]) -> list[str]:
    """Replace each group by its members and drop repeats. Other names pass through unchecked."""
    return list(dict.fromkeys(member for name in names for member in GROUPS.get(name, (name,))))
