"""Write synthetic datasets in the released layouts, and untrained weights. Timings do not depend on their values."""

import io
from itertools import product
from math import ceil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage.data import astronaut

from bench.corruptions import BENCHMARK
from bench.data.catalog import open_dataset
from bench.models.architectures.autoencoder import VQAutoencoder
from bench.models.build import build_model
from bench.models.loaders.checkpoint import save_checkpoint
from bench.models.loaders.untrained import build_untrained
from bench.models.probe import assemble_model
from benchmarks.workloads import TIMM_MODELS, Size, Workload

CORRUPTIONS = BENCHMARK[:4]  # With five severities each, these give up to 20 cells.
DISTINCT_JPEG_COUNT = 200


def write_inputs(workload: Workload, size: Size, directory: Path) -> None:
    """Write the dataset and the checkpoint that `workload` reads at `size` into `directory`."""
    (_write_imagenet if workload.dataset == "imagenet-c" else _write_cifar)(size, directory)
    torch.manual_seed(0)
    metadata, recipe = open_dataset(workload.dataset, directory).metadata, workload.recipe
    if workload.model in TIMM_MODELS:  # `build_model` would download the pretrained weights
        components = build_untrained(workload.architecture, len(metadata.classes), metadata.channels, None)
        model, _ = assemble_model(components, metadata)
    else:
        model = build_model(workload.model, metadata, pretext_task_count=recipe != "natural")
    model.autoencoder = VQAutoencoder() if recipe == "ttcp++" else None
    path, architecture = directory / workload.checkpoint_name, workload.architecture
    save_checkpoint(
        path, model, architecture=architecture, recipe=recipe, metadata=metadata, training={}, clean_accuracy=None
    )


def _make_noisy_crops(count: int, image_size: int, sigma: float) -> np.ndarray:
    rng, photo = np.random.default_rng(0), astronaut()
    corners = rng.integers(0, len(photo) - image_size, (count, 2))
    crops = np.stack([photo[top : top + image_size, left : left + image_size] for top, left in corners])
    return (crops + sigma * 255 * rng.standard_normal(crops.shape, np.float32)).clip(0, 255).astype(np.uint8)


def _write_cifar(size: Size, directory: Path) -> None:
    images, labels = _make_noisy_crops(10_000, 32, 0.1), np.arange(10_000, dtype=np.uint8) % 10
    for name in ("CIFAR-10-C", "cifar-10-batches-bin"):
        (directory / name).mkdir(exist_ok=True)
    np.save(directory / "CIFAR-10-C/labels.npy", np.tile(labels, 5))
    for index, corruption in enumerate(CORRUPTIONS[: ceil(size.cell_count / 5)]):
        all_severities = np.concatenate([images ^ (5 * index + severity) for severity in range(5)])
        np.save(directory / f"CIFAR-10-C/{corruption}.npy", all_severities)
    records = np.column_stack([labels, images.transpose(0, 3, 1, 2).reshape(len(images), -1)])
    for name in ("test_batch", *(f"data_batch_{number}" for number in range(1, 6))):
        records.tofile(directory / f"cifar-10-batches-bin/{name}.bin")


def _write_imagenet(size: Size, directory: Path) -> None:
    jpegs, classes = [], open_dataset("imagenet-c", directory).metadata.classes
    for crop in _make_noisy_crops(min(size.image_count, DISTINCT_JPEG_COUNT), 224, 0.08):
        Image.fromarray(crop).save(buffer := io.BytesIO(), "JPEG", quality=85)
        jpegs.append(buffer.getvalue())
    for severity, index in product(range(1, size.cell_count + 1), range(size.image_count)):
        parent = directory / "ImageNet-C" / CORRUPTIONS[0] / str(severity) / classes[index % len(classes)]
        parent.mkdir(parents=True, exist_ok=True)
        (parent / f"ILSVRC2012_val_{index + 1:08}.JPEG").write_bytes(jpegs[(index + severity) % len(jpegs)])
