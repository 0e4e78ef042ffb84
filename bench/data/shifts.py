"""Base classes of datasets whose corruptions are generated, and of those that read them from released files."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from bench import corruptions as registry
from bench.data.base import Dataset, DatasetMetadata, Images, Preprocess
from bench.schema.constants import CLEAN
from bench.utils.errors import BenchError, make_unknown_name_error

if TYPE_CHECKING:
    from bench.data.corruption_spec import CorruptionSpec

RELEASED_SEVERITY_COUNT = 5


def _expand_shifts(
    dataset_name: str, severity_counts: Mapping[str, int], corruptions: list[str], severities: list[int] | None
) -> list[tuple[str, int]]:
    """Return the (corruption, severity) pairs, validated against the number of severities of each corruption."""
    shifts = []
    for name in registry.expand(corruptions):
        if name == CLEAN:
            shifts.append((CLEAN, 0))
            continue
        if name not in severity_counts:
            raise make_unknown_name_error(f"{dataset_name} corruption", name, [CLEAN, *severity_counts])
        count = severity_counts[name]
        for severity in range(1, count + 1) if severities is None else dict.fromkeys(severities):
            if severity not in range(1, count + 1):
                choices = f"a severity from 1 to {count}" if count > 1 else "severity 1, its only one"
                raise BenchError(
                    f"{name} on {dataset_name} has no severity {severity}. Use {choices}. "
                    f"For uncorrupted images, use the corruption '{CLEAN}'."
                )
            shifts.append((name, severity))
    return shifts


class _CachingDataset(Dataset):
    """A dataset that lists and validates each set of files once, however many cells request it."""

    @cached_property
    def _image_cache(self) -> dict[Hashable, Images]:
        return {}

    def _open_cached(self, open_images: Callable[..., Images], *arguments: Hashable) -> Images:
        if arguments not in self._image_cache:
            self._image_cache[arguments] = open_images(*arguments)
        return self._image_cache[arguments]


class CleanDataset(_CachingDataset):
    """Uncorrupted images, from which corruptions are generated."""

    constants: str | None = None  # the name of the set of corruption strengths; None selects it by image size
    jpeg = False  # whether corrupted images are re-encoded as JPEG, as the dataset's released version was

    @abstractmethod
    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        """Return the first `limit` uncorrupted test images (None: all)."""

    def get_corruption_preprocess(self, preprocess: Preprocess) -> Preprocess:
        """Return the preprocessing to apply before a corruption, for a model whose input format is `preprocess`."""
        return preprocess

    def expand_shifts(self, corruptions: list[str], severities: list[int] | None) -> list[tuple[str, int]]:
        severity_counts = registry.get_severity_counts(self.constants or "imagenet")
        return _expand_shifts(self.metadata.name, severity_counts, corruptions, severities)

    def test_images(
        self, corruption: str, severity: int, *, seed: int, limit: int | None, preprocess: Preprocess
    ) -> Images:
        if corruption == CLEAN:
            return self._open_cached(self.clean_images, preprocess, limit)
        self.expand_shifts([corruption], [severity])
        clean_images = self._open_cached(self.clean_images, self.get_corruption_preprocess(preprocess), limit)
        return self.corrupt_images(clean_images, corruption, severity, seed)

    def corrupt_images(self, images: Images, corruption: str, severity: int, seed: int) -> Images:
        """Return `images` under a corruption with this dataset's constants. They are generated on first use."""
        from bench.data.corruption_spec import CorruptionSpec
        from bench.data.generated import GeneratedImages

        spec = self._corruption_specs.get((corruption, severity))
        if spec is None or not spec.is_builtin:  # a user may register another function, or edit its files
            spec = CorruptionSpec(corruption, severity, seed=seed, constants=self.constants, jpeg=self.jpeg)
            self._corruption_specs[corruption, severity] = spec
        return GeneratedImages(images, spec.replace_seed(seed))

    @cached_property
    def _corruption_specs(self) -> dict[tuple[str, int], CorruptionSpec]:
        return {}


class ReleasedDataset(_CachingDataset):
    """Published files of corrupted images.

    Args:
        clean: The clean counterpart, on which models are trained.
        name: The dataset's name.
    """

    severity_counts: Mapping[str, int] = dict.fromkeys((*registry.BENCHMARK, *registry.EXTRA), RELEASED_SEVERITY_COUNT)

    def __init__(self, clean: CleanDataset, name: str) -> None:
        self.clean, self._name = clean, name

    @cached_property
    def metadata(self) -> DatasetMetadata:
        return replace(self.clean.metadata, name=self._name, released=True, corruptions=tuple(registry.BENCHMARK))

    @abstractmethod
    def corrupted_images(self, corruption: str, severity: int, limit: int | None) -> Images:
        """Return the first `limit` images (None: all) of one corruption and severity, exactly as stored."""

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        """Return the first `limit` test images (None: all) of the clean counterpart."""
        return self.clean.clean_images(preprocess, limit)

    def expand_shifts(self, corruptions: list[str], severities: list[int] | None) -> list[tuple[str, int]]:
        names = [name for entry in corruptions for name in (self.metadata.corruptions if entry == "all" else [entry])]
        generated_names = registry.get_severity_counts(self.clean.constants or "imagenet")
        for name in registry.expand(names):
            if name not in self.severity_counts and name in generated_names:
                raise BenchError(
                    f"{self._name} was released without {name}. Generate it with the dataset "
                    f"{self.clean.metadata.name}, or choose from: {', '.join(self.severity_counts)}."
                )
        return _expand_shifts(self._name, self.severity_counts, names, severities)

    def test_images(
        self, corruption: str, severity: int, *, seed: int, limit: int | None, preprocess: Preprocess
    ) -> Images:
        if corruption == CLEAN:
            return self._open_cached(self.clean_images, preprocess, limit)
        self.expand_shifts([corruption], [severity])
        return self._open_cached(self.corrupted_images, corruption, severity, limit)

    def train_images(self, preprocess: Preprocess) -> Images:
        return self.clean.train_images(preprocess)

    def open_source_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        return self.clean.open_source_images(preprocess, limit)

    def source_test_images(self, preprocess: Preprocess, limit: int | None) -> Images | None:
        return self.clean.source_test_images(preprocess, limit)
