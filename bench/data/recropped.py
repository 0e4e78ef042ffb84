"""Enlarge released images and crop them to their size again, as RobustBench's `Res256Crop224` does to ImageNet-C."""

from functools import cached_property

import numpy as np
from PIL import Image

from bench.data.base import ImageView
from bench.hashing.code import hash_code
from bench.utils.files import hash_json

SCALE = 256 / 224


class RecroppedImages(ImageView):
    """The images of `base` after a bilinear resize by `SCALE` and a center crop to their stored size."""

    @cached_property
    def fingerprint(self) -> str:
        return hash_json([self.base.fingerprint, hash_code(_resize_and_crop)])

    def read(self, positions: np.ndarray) -> np.ndarray:
        return np.stack([_resize_and_crop(pixels) for pixels in self.base.read(positions)])


def _resize_and_crop(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    resized = Image.fromarray(pixels).resize((round(width * SCALE), round(height * SCALE)), Image.Resampling.BILINEAR)
    top, left = (resized.height - height) // 2, (resized.width - width) // 2
    return np.asarray(resized)[top : top + height, left : left + width]
