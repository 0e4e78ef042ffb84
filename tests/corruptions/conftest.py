import numpy as np
import pytest

from bench.corruptions import unregister_corruptions
from bench.corruptions.registry import bind_corruption


def corrupt_image(image, name, severity, constants, rng=None):
    return bind_corruption(name, severity, constants).apply(image, rng or np.random.default_rng(0))


@pytest.fixture(autouse=True)
def fresh_cache_and_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("BENCH_FROST", raising=False)
    yield
    unregister_corruptions(lambda _module: True)
