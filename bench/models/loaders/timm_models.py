"""Load a timm model with the preprocessing that its weights were trained with."""

from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from bench.data.base import Preprocess
from bench.data.imagenet_classes import IMAGENET_CLASS_COUNT, get_wordnet_ids
from bench.models.architectures.blocks import make_sequential
from bench.models.catalog import TIMM_PREFIX
from bench.models.components import ModelComponents, Normalization, with_input_size
from bench.models.downloads import intercept_downloads
from bench.utils.errors import BenchError


def load_timm_model(
    spec: str, *, pretrained: bool, class_count: int | None = None, image_size: int | None = None
) -> ModelComponents:
    """Create a timm model.

    Args:
        spec: `timm:NAME`.
        pretrained: Whether to load the pretrained weights, which are downloaded on first use.
        class_count: The number of outputs, or None for that of the pretrained weights.
        image_size: The input size in pixels, or None for that of the pretrained weights.
    """
    import timm

    name = spec.removeprefix(TIMM_PREFIX)
    config = _get_pretrained_config(name)
    channels, default_size, _ = config.input_size
    preprocess = with_input_size(Preprocess(default_size, config.crop_pct, config.interpolation, channels), image_size)
    overrides: dict[str, Any] = {} if class_count is None else {"num_classes": class_count}
    if config.fixed_input_size and preprocess.size != default_size:
        overrides["img_size"] = preprocess.size
    try:
        with intercept_downloads(spec, name):
            network: Any = timm.create_model(name, pretrained=pretrained, **overrides)
    except Exception as error:  # The hub client, its HTTP library and timm each have their own exception types.
        raise BenchError(
            f"Cannot load {spec}: {error}\ntimm downloads weights from Hugging Face on first use. Without network "
            "access, copy its cache (HF_HOME) from another machine, or pass the file as timm:NAME@FILE."
        ) from error
    has_imagenet_head = pretrained and class_count is None and config.num_classes == IMAGENET_CLASS_COUNT
    if type(network) is timm.models.ResNet:
        network = make_sequential(**dict(network.named_children()))  # A rotation branch requires an nn.Sequential.
    crop_note = f"Clean images are center-cropped, not {config.crop_mode!r} as in timm."
    return ModelComponents(
        name=spec,
        architecture=spec,
        network=network,
        preprocess=preprocess,
        normalization=Normalization(tuple(config.mean), tuple(config.std)),
        classes=get_wordnet_ids() if has_imagenet_head else None,
        note="" if config.crop_mode == "center" else crop_note,
        code=timm.__version__,
    )


def _get_pretrained_config(name: str) -> Any:
    import timm

    with suppress(RuntimeError):  # Raised for a known model with an unknown tag.
        if config := timm.get_pretrained_cfg(name):
            return config
    similar_names = get_close_matches(name, timm.list_pretrained(), n=3)
    suggestion = f" Did you mean {' or '.join(similar_names)}?" if similar_names else ""
    raise BenchError(f"timm has no model '{name}'.{suggestion} timm.list_pretrained() returns the valid names.")
