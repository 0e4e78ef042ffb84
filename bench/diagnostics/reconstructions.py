"""Draw corrupted images next to an autoencoder's reconstructions of them."""

import numpy as np
import torch
from PIL import Image

from bench.data.base import Dataset
from bench.diagnostics.corruption_preview import CorruptionPreview
from bench.diagnostics.image_grid import draw_grid
from bench.models.catalog import is_architecture
from bench.models.source import load_source_model
from bench.schema.constants import CLEAN
from bench.streams.batch_loader import to_input
from bench.training.job import TrainingJob
from bench.utils.errors import BenchError

DEFAULT_CORRUPTIONS = ["gaussian_noise", "impulse_noise", "shot_noise", "speckle_noise"]


def draw_reconstructions(spec: str, dataset: Dataset, index: int, preview: CorruptionPreview) -> Image.Image:
    """Draw two rows per corruption, the inputs and their reconstructions. The first column is the clean image.

    Args:
        spec: A model with an autoencoder. An architecture name selects its trained or shipped ttcp++ checkpoint.
        dataset: The dataset that provides the image.
        index: The index of the image in the test set.
        preview: The corruptions, severities and seed.
    """
    shifts = dataset.expand_shifts(preview.corruptions or DEFAULT_CORRUPTIONS, preview.severities)
    if is_architecture(spec):
        path = TrainingJob(spec, "ttcp++", dataset, torch.device("cpu")).find_checkpoint()
        if path is None:
            raise BenchError(f"{spec} has no autoencoder yet. Train it with `bench train --recipe ttcp++`.")
        spec = str(path)
    source = load_source_model(spec, dataset.metadata)
    model = source.model
    if model.autoencoder is None:
        raise BenchError(f"{source.name} has no autoencoder. Pass a ttcp++ checkpoint, or MODEL:autoencoder=FILE.")

    tiles = {}
    for name, severity in shifts:
        for column, shift in {0: (CLEAN, 0), severity: (name, severity)}.items():
            images = dataset.test_images(*shift, seed=preview.seed, limit=index + 1, preprocess=model.preprocess)
            inputs = to_input(torch.from_numpy(images.read(np.array([index]))), model.preprocess)
            for row, batch in {name: inputs, f"{name}, reconstructed": model.reconstruct(inputs)}.items():
                tiles[row, column] = (batch[0].permute(1, 2, 0) * 255).round().byte().numpy()
    return draw_grid(f"{dataset.metadata.name}, image {index}, through the autoencoder of {source.name}", tiles)
