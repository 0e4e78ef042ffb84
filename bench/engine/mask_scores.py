"""Score segmentation predictions: pixel counts for every image, and thumbnails of a few."""

from io import BytesIO

import numpy as np
from PIL import Image
from torch import Tensor

from bench.data.base import IGNORE_INDEX, Images
from bench.store.pixel_counts import COUNT_COLUMN_PREFIXES, PICTURE_COLUMNS

THUMBNAIL_COUNT = 4  # the first images in the dataset's order
THUMBNAIL_SIZE = 256


class MaskScorer:
    """Score consecutive batches against the masks of `images`."""

    def __init__(self, images: Images) -> None:
        self._images, self._row_count = images, 0
        self._thumbnails: dict[int, tuple[int, list[bytes]]] = {}  # by image index: its latest row, and the PNG files

    def __call__(self, indices: np.ndarray, logits: Tensor, predicted_labels: Tensor) -> dict[str, np.ndarray]:
        """Return the score columns for the images at `indices`."""
        images, class_count = self._images, logits.shape[1]
        assert images.volumes is not None
        masks, predictions = images.read_masks(indices), predicted_labels.byte().cpu().numpy()
        counts = np.stack([_count_pixels(*pair, class_count) for pair in zip(masks, predictions, strict=True)], axis=2)
        for offset in np.flatnonzero(np.isin(images.samples[indices], images.samples[:THUMBNAIL_COUNT])):
            arrays = images.read(indices[[offset]])[0], masks[offset], predictions[offset]
            self._thumbnails[indices[offset]] = self._row_count + int(offset), [*map(_encode_thumbnail, arrays)]
        self._row_count += len(indices)
        confidence = logits.softmax(1).amax(1).mean((1, 2)).cpu().numpy()
        return {"volume": images.volumes[indices], "confidence": confidence} | {
            f"{kind}_{label}": column
            for kind, columns in zip(COUNT_COLUMN_PREFIXES, counts, strict=True)
            for label, column in enumerate(columns)
        }

    def get_thumbnail_columns(self) -> dict[str, np.ndarray]:
        """Return the thumbnail columns for all rows so far. A row without thumbnails holds None."""
        if not self._thumbnails:
            return {}
        columns = np.full((len(PICTURE_COLUMNS), self._row_count), None)
        for row_index, png_files in self._thumbnails.values():
            columns[:, row_index] = np.array(png_files, object)
        return dict(zip(PICTURE_COLUMNS, columns, strict=True))


def _count_pixels(mask: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Return the number of true, predicted and correctly predicted pixels of each class."""
    is_labeled = mask != IGNORE_INDEX
    selections = mask[is_labeled], prediction[is_labeled], mask[mask == prediction]
    return np.array([np.bincount(labels, minlength=class_count) for labels in selections], np.int32)


def _encode_thumbnail(pixels: np.ndarray) -> bytes:
    image, buffer = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), BytesIO()
    resampling = Image.Resampling.NEAREST if pixels.ndim == 2 else Image.Resampling.BOX
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE), resampling, reducing_gap=None)
    image.save(buffer, "PNG")
    return buffer.getvalue()
