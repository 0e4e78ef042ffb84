"""Restore each test image under a prior of clean patches, and classify it with the unchanged model."""

from functools import partial

import torch
from torch import Tensor

import bench
from bench.methods.shared.patch_restoration import Restorer
from bench.methods.shared.patch_sources import load_or_fit_mixture, load_shipped_mixture

SOURCE_IMAGES = 2000


def build_restorer(stream: bench.Stream, *, source_images: int = SOURCE_IMAGES) -> Restorer:
    """Return the function that restores a batch of `stream`. `source_images` is as in `patch_prior`."""
    fit = partial(load_or_fit_mixture, stream.source_images, source_images)
    return Restorer(stream.once(fit if source_images else load_shipped_mixture))


@bench.method(
    "patch-prior",
    tasks=["classification", "segmentation"],
    needs=["source-images"],
    state="episodic",
    batch_size=200,
    defaults={
        "large": {"batch_size": 16},
        "cifar10": {"source_images": 0},
        "imagenet": {"source_images": 0},
        "mnist-demo": {"source_images": 200},
    },
    one_core=True,
    input_transform=build_restorer,
)
def patch_prior(
    model: bench.Model,
    stream: bench.Stream,
    *,
    source_images: bench.Whole = SOURCE_IMAGES,
    flip: bool = True,
) -> bench.Predictions:
    """Infer each image's noise under a Gaussian mixture of clean patches, remove it, and classify the result.

    `patch-prior+METHOD` runs any other method on the restored images.

    Args:
        source_images: The number of training images that the prior is fitted to. 0 selects the shipped prior, which
            was fitted to CIFAR-10's.
        flip: Whether to average the logits with those of the mirrored image, if the dataset's labels allow it.
    """
    restore = build_restorer(stream, source_images=source_images)

    @torch.no_grad()
    def classify(restored: Tensor) -> Tensor:
        logits = model(restored)
        if not (flip and stream.flips):
            return logits
        mirrored_logits = model(restored.flip(3))
        return (logits + (mirrored_logits.flip(3) if stream.task == "segmentation" else mirrored_logits)) / 2

    stream.probe = lambda images: classify(restore(images))
    yield from map(bench.graphed(classify), map(restore, stream))
