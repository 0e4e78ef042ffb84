from pathlib import Path

import pytest
import torch

from bench.data.catalog import open_dataset
from bench.training.job import TrainingJob


@pytest.fixture(scope="session")
def digit_unet(isolated_directories):
    """The path of a U-Net trained for one epoch, in the cache that `bench run` searches."""
    dataset, overrides = open_dataset("mnist-masks", Path()), {"epochs": 1, "batch_size": 16}
    return TrainingJob("unet8", "natural", dataset, torch.device("cpu"), limit=800, overrides=overrides).run()
