"""Load an image classifier of the optional transformers package, with the preprocessing of its image processor."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from bench.data.base import Preprocess
from bench.data.download import are_downloads_forbidden
from bench.data.imagenet_classes import IMAGENET_CLASS_COUNT, get_wordnet_ids
from bench.models.catalog import TRANSFORMERS_PREFIX
from bench.models.components import ModelComponents, Normalization, with_input_size
from bench.models.downloads import check_download
from bench.utils.errors import BenchError

RAMP_WIDTH = 256  # One pixel for each 8-bit value.
MIN_IMAGENET_LABEL_AGREEMENT = 0.9  # Label lists spell a few of ImageNet's names differently.
FACTORY_HINT = "Load it in a FILE.py:factory instead."


class ReverseChannels(nn.Module):
    """Convert RGB images to BGR."""

    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


def load_transformers_model(spec: str, image_size: int | None) -> ModelComponents:
    """Load a classifier without running any code from its repository.

    Args:
        spec: `hf:NAME`, where NAME is a Hugging Face repository or a directory from `save_pretrained`.
        image_size: The input size in pixels, or None for that of the image processor.
    """
    if find_spec("transformers") is None:
        raise BenchError(f"{spec} needs the transformers package: pip install 'ttabench[transformers]'")
    import transformers
    from huggingface_hub.constants import HF_HUB_CACHE

    name = spec.removeprefix(TRANSFORMERS_PREFIX)
    directory = Path(name).expanduser()
    source = str(directory) if directory.is_dir() else name
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": are_downloads_forbidden()}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, **options)
        network, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
            source, dtype="float32", weights_only=True, output_loading_info=True, **options
        )
    except Exception as error:  # The hub client, its HTTP library and transformers each have their own exception types.
        if isinstance(error, OSError) and not directory.is_dir():
            check_download(f"https://huggingface.co/{name}", None, HF_HUB_CACHE)
        raise BenchError(
            f"Cannot load {spec}: {error}\nPass a Hugging Face repository or a directory with an image classifier and "
            "its image processor. Without network access, copy the cache (HF_HOME) from another machine."
        ) from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise BenchError(
            f"{spec} has no weights for {len(missing_keys)} tensors (such as {missing_keys[0]}), which would be "
            "random. Use a model that was trained for image classification."
        )
    channels = getattr(network.config, "num_channels", 3)
    normalization, is_bgr = _measure_normalization(processor, channels)
    return ModelComponents(
        name=TRANSFORMERS_PREFIX + directory.resolve().name if directory.is_dir() else spec,
        network=nn.Sequential(ReverseChannels(), network) if is_bgr else network,
        preprocess=with_input_size(_measure_preprocess(processor, channels, spec), image_size),
        normalization=normalization,
        classes=_get_class_names(network.config.id2label),
        code=(transformers.__version__, network.config.to_json_string()),
    )


# Each processor class interprets its settings differently, so these functions measure what it does to test images.
def _process_image(processor: Any, image: Image.Image, channels: int) -> np.ndarray:
    image = image.convert("L" if channels == 1 else "RGB")
    return processor(images=image, return_tensors="pt")["pixel_values"][0].double().numpy()


def _measure_normalization(processor: Any, channels: int) -> tuple[Normalization, bool]:
    """Return the normalization in RGB order, and whether the processor reverses the channels."""
    black, white, red = (
        np.median(_process_image(processor, Image.new("RGB", (RAMP_WIDTH, RAMP_WIDTH), color), channels), (1, 2))
        for color in ("black", "white", "red")
    )
    is_bgr, std = bool((red - black).argmax() == 2), 1 / (white - black)
    mean, std = (tuple(values.round(6).tolist()[:: -1 if is_bgr else 1]) for values in (-black * std, std))
    return Normalization(mean, std), is_bgr


def _measure_preprocess(processor: Any, channels: int, spec: str) -> Preprocess:
    """Return the size, crop and stretch, from the slopes of a horizontal and a vertical ramp after processing."""
    rows, columns = np.indices((2 * RAMP_WIDTH, RAMP_WIDTH))
    black, white, horizontal, vertical = (
        _process_image(processor, Image.fromarray(pixels.astype(np.uint8)), channels)[0]
        for pixels in (0 * rows, 0 * rows + 255, columns, rows // 2)
    )
    if (size := len(black)) != black.shape[1] or np.ptp(white) > 1e-3:
        raise BenchError(f"The image processor of {spec} does not resize and crop to a square. {FACTORY_HINT}")
    resized_width, resized_height = (
        round(RAMP_WIDTH * (white - black).mean() / 255 / np.polyfit(np.arange(size), ramp, 1)[0])
        for ramp in (horizontal[size // 2], vertical[:, size // 2])
    )
    resample = getattr(processor, "resample", Image.Resampling.BILINEAR)
    interpolation = Image.Resampling(resample).name.lower() if isinstance(resample, int) else resample.value
    return Preprocess(size, size / resized_width, interpolation, channels, stretch=resized_height < 1.5 * resized_width)


def _get_class_names(labels_by_index: dict[int, str]) -> tuple[str, ...] | None:
    """Return the name of each output, as a WordNet ID for ImageNet's classes, or None if the model has no names."""
    from timm.data import ImageNetInfo

    labels = tuple(str(labels_by_index[index]) for index in sorted(labels_by_index))
    if len(labels) == 1 or labels[0] == "LABEL_0":
        return None
    if len(labels) - IMAGENET_CLASS_COUNT in (0, 1):  # Models from TensorFlow start with a background class.
        descriptions = ImageNetInfo().label_descriptions()
        pairs = zip(labels[-IMAGENET_CLASS_COUNT:], descriptions, strict=True)
        matches = [label.replace("_", " ").lower() in description.lower() for label, description in pairs]
        if np.mean(matches) >= MIN_IMAGENET_LABEL_AGREEMENT:
            return (*labels[:-IMAGENET_CLASS_COUNT], *get_wordnet_ids())
    return labels
