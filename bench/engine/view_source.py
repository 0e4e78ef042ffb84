"""Cut random views from uncropped images, and encode them with the source model through the feature cache."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bench.api.stream import Batch
from bench.data.threads import map_slices
from bench.hashing.code import hash_code
from bench.models.clip.feature_cache import get_or_compute_features
from bench.runtime.devices import upload_array
from bench.streams.batch_loader import to_float
from bench.transforms.augmix import AUGMIX_DRAWS, apply_augmix
from bench.transforms.resized_crops import CROP_DRAWS, cut_resized_crop
from bench.utils.files import hash_text

if TYPE_CHECKING:
    from bench.models.model import Model

AUGMIX_STRENGTH = 1.0  # as in TPT
VIEWS_PER_PASS, VIEWS_PER_THREAD = 64, 8


def describe_image_tower(model: Model, precision: str) -> list[Any]:
    """Return a JSON value that identifies what the source `model` computes in `embed_images` at `precision`."""
    return [model.network.tower_hash, model.mean.tolist(), model.std.tolist(), model.channels_last, precision]


class ViewSource:
    """The views of a cell's images.

    The views of one image are always encoded together and without any others. Their features are therefore the same
    to the last bit at any batch size, and whether or not they come from the cache.

    Args:
        copy_model: Returns the source model on the device, at the cell's precision.
        model_key: The result of `describe_image_tower`, or None to cache nothing.
        seed: The cell's seed.
        flips: Whether views may be flipped horizontally.

    Attributes:
        saved_seconds: The time that the features which were read from the cache took to compute.
    """

    def __init__(self, copy_model: Callable[[], Model], model_key: Any, seed: int, flips: bool) -> None:
        self._get_model, self._model_key, self._seed, self._flips = cache(copy_model), model_key, seed, flips
        self.saved_seconds = 0.0

    def cut_views(self, batch: Batch, count: int, augmix: bool) -> Tensor:
        """Return the result of `Stream.views` for `batch`."""
        if count == 1:
            return batch.images[:, None].clone()
        pairs = zip(batch.images[:, None], _read_originals(batch), strict=True)
        return torch.stack(
            [torch.cat([image, self._cut_crops(pixels, image, count, augmix)]) for image, pixels in pairs]
        )

    def encode_views(self, batch: Batch, count: int, augmix: bool) -> Tensor:
        """Return the result of `Stream.view_features` for `batch`."""
        device, rows = batch.images.device, []
        # The first view has its own entry, which all counts and seeds share.
        for image, pixels in zip(batch.images[:, None], batch.images.detach().cpu().numpy(), strict=True):
            rows.append([self._get_features([_hash_pixels(pixels)], device, image.detach)])
        for row, original in zip(rows, _read_originals(batch) if count > 1 else (), strict=False):
            description = [_hash_pixels(original), batch.images.shape[1:], count, augmix, self._seed, self._flips]
            cut_crops = partial(self._cut_crops, original, batch.images, count, augmix)
            row.append(self._get_features(description, device, cut_crops))
        return torch.stack([torch.cat(row) for row in rows]).to(device)

    def _cut_crops(self, original: np.ndarray, images: Tensor, count: int, augmix: bool) -> Tensor:
        """Return the views 1 to `count` - 1 of `original`, with the size and the device of `images`."""
        generator = np.random.PCG64([self._seed, int(_hash_pixels(original), 16)])
        raw_draws = generator.random_raw((count - 1, CROP_DRAWS + AUGMIX_DRAWS))
        draws = (raw_draws >> np.uint64(40)).astype(np.float32) / 2**24
        picture = Image.fromarray(np.broadcast_to(original, (*original.shape[:2], 3)))
        cut_crop = partial(cut_resized_crop, picture, size=(images.shape[3], images.shape[2]), flips=self._flips)
        crops = map_slices(
            len(draws), lambda rows: np.stack([*map(cut_crop, draws[rows, :CROP_DRAWS])]), VIEWS_PER_THREAD
        )
        views = to_float(upload_array(np.concatenate([*crops])[..., : images.shape[1]], images.device))
        if not augmix:
            return views
        return apply_augmix(views, upload_array(draws[:, CROP_DRAWS:], images.device), strength=AUGMIX_STRENGTH)

    def _get_features(self, description: list[Any], device: torch.device, get_views: Callable[[], Tensor]) -> Tensor:
        @torch.no_grad()
        def encode() -> Tensor:
            with torch.autocast(device.type, enabled=False):  # The calling method may have enabled it.
                embeddings = map(self._get_model().embed_images, get_views().split(VIEWS_PER_PASS))
                return F.normalize(torch.cat([*embeddings]))

        if self._model_key is None:
            return encode().cpu()
        features, saved_seconds = get_or_compute_features([self._key_prefix, description], device, encode)
        self.saved_seconds += saved_seconds
        return features

    @cached_property
    def _key_prefix(self) -> list[Any]:
        return [self._model_key, _hash_view_code(), version("pillow")]


@cache
def _hash_view_code() -> str:
    return hash_code(ViewSource)


def _hash_pixels(pixels: np.ndarray) -> str:
    return hash_text(f"{pixels.shape}".encode() + pixels.tobytes())


def _read_originals(batch: Batch) -> Iterator[np.ndarray]:
    """Yield each uncropped image as a uint8 HWC array. A batch that has no dataset is its own original."""
    if batch.original_readers is not None:
        return (read_original() for read_original in batch.original_readers)
    return iter((batch.images.detach() * 255).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy())
