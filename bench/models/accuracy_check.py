"""Measure a model's accuracy without adaptation, and test statistically that it reaches the declared value."""

from contextlib import suppress
from copy import deepcopy

import torch

from bench.data.base import Dataset, Images
from bench.models.model import Model
from bench.models.source import SourceModel
from bench.streams.batch_loader import load_input_batches
from bench.utils.console import print_status
from bench.utils.errors import BenchError
from bench.utils.files import get_cache_directory, hash_json, write_file

SAMPLE_SIZES = (256, 2048)  # The larger sample is evaluated only if the smaller one is inconclusive.
TOLERANCE_POINTS = 1.0  # Allows for rounding, a different resize, or an accuracy that was measured on a subset.
# Thresholds on the probability that a correctly loaded model scores as low as the measured accuracy.
ACCEPT_P_VALUE, REJECT_P_VALUE = 0.1, 1e-5


@torch.no_grad()
def compute_accuracy(model: Model, images: Images, device: torch.device) -> float:
    """Return the accuracy in percent of an eval-mode `model` on `device`, applying its autoencoder if it has one."""
    correct_count = 0
    for inputs, positions in load_input_batches(images, model.preprocess, device, batch_size=100):
        logits = model(inputs if model.autoencoder is None else model.reconstruct(inputs))
        correct_count += int((logits.argmax(1).cpu().numpy() == images.labels[positions]).sum())
    return 100 * correct_count / len(images)


def check_clean_accuracy(source: SourceModel, dataset: Dataset, device: torch.device) -> None:
    """Raise `BenchError` if a model scores far below its declared accuracy. A pass is cached.

    Args:
        source: The model to check. Nothing is measured if it declares no accuracy.
        dataset: The dataset that provides clean held-out images of the source domain.
        device: The device on which a copy of the model is evaluated.
    """
    declared, metadata = source.clean_accuracy, dataset.metadata
    cache_key = hash_json([source.weights, source.code, declared, metadata.source, metadata.identity])
    marker_path = get_cache_directory() / "checked" / cache_key
    if declared is None or marker_path.exists():
        return
    from scipy.special import bdtr

    model = deepcopy(source.model).to(device)
    for sample_size in SAMPLE_SIZES:
        images = dataset.source_test_images(model.preprocess, sample_size)
        if images is None:
            print_status(f"The declared accuracy of {source.name} is not checked: no clean images are available.")
            return
        measured, image_count = compute_accuracy(model, images, device), len(images)
        p_value = bdtr(round(measured * image_count / 100), image_count, max(declared - TOLERANCE_POINTS, 0) / 100)
        if p_value < REJECT_P_VALUE:
            raise BenchError(
                f"{source.name} declares a clean accuracy of {declared:.1f}%, but scores {measured:.1f}% on "
                f"{image_count:,} clean images of {metadata.name}. Check its normalization, input size and class "
                "order, and that the declared accuracy refers to these weights and this dataset."
            )
        if p_value > ACCEPT_P_VALUE or image_count < sample_size:
            break
    with suppress(BenchError):  # With a read-only cache, the check repeats.
        write_file(marker_path, b"")
