import pytest
import torch

from bench.data.base import DatasetMetadata
from bench.data.catalog import open_dataset


@pytest.fixture(scope="session")
def make_metadata():
    """Return a factory of dataset metadata. `classes` is a class count or a sequence of names."""

    def make_metadata(classes=10, *, family="toy", source="toy", image_size=32, channels=3):
        names = tuple(f"c{index}" for index in range(classes)) if isinstance(classes, int) else tuple(classes)
        return DatasetMetadata(
            name="toy", family=family, source=source, classes=names, side=image_size, channels=channels
        )

    return make_metadata


@pytest.fixture(scope="session")
def cifar10(real_data):
    return open_dataset("cifar10", real_data)


@pytest.fixture
def images():
    return torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)
