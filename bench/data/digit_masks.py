"""A segmentation dataset that needs no download: the demo's digits, with each stroke labeled as its digit."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bench.data.base import Images, ImageView, Preprocess
from bench.data.mnist import MnistDemo
from bench.hashing.code import hash_code
from bench.utils.errors import BenchError
from bench.utils.files import hash_json

STROKE_THRESHOLD = 128


class MnistMasks(MnistDemo):
    """The dataset `mnist-masks`. Class 0 is the background, and class d + 1 is a stroke of the digit d."""

    metadata = replace(
        MnistDemo.metadata,
        name="mnist-masks",
        source="mnist-masks",
        task="segmentation",
        metric="miou",
        classes=("background", *MnistDemo.metadata.classes),
        architecture="unet8",
        corruptions=("gaussian_noise",),
        note="A toy task: the masks are the clean digits' strokes, each labelled with its digit.",
    )

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        return _StrokeImages(super().clean_images(preprocess, limit), preprocess)

    def train_images(self, preprocess: Preprocess) -> Images:
        return _StrokeImages(super().train_images(preprocess), preprocess)

    def source_test_images(self, preprocess: Preprocess, limit: int | None) -> Images | None:
        return None


class _StrokeImages(ImageView):
    def __init__(self, digits: Images, preprocess: Preprocess) -> None:
        if preprocess.size not in (None, image_size := MnistDemo.metadata.side):
            raise BenchError(
                f"mnist-masks has images of {image_size} pixels, but the model has size={preprocess.size}. "
                "Remove the model's size option."
            )
        super().__init__(digits)
        self.labels, self.volumes = np.zeros_like(digits.labels), digits.samples

    @cached_property
    def fingerprint(self) -> str:
        return hash_json([self.base.fingerprint, hash_code(_StrokeImages.read_masks)])

    def read_masks(self, positions: np.ndarray) -> np.ndarray:
        is_stroke = self.read(positions)[..., 0] >= STROKE_THRESHOLD
        return (is_stroke * (1 + self.base.labels[positions, None, None])).astype(np.uint8)
