"""BatchNorm under vmap on CUDA gives PyTorch's values and never passes cuDNN a channels-last input."""

import pytest
import torch
from torch import nn
from torch.func import vmap

from bench.kernels import run_layers


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("track_running_stats", [True, False])
def test_values_and_gradients_match(affine, track_running_stats, monkeypatch):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, affine=affine, track_running_stats=track_running_stats)
    )
    network.double()(torch.randn(8, 3, 5, 5).double())
    network.eval()
    images = torch.randn(6, 2, 5, 5, 3).double().movedim(-1, 2).requires_grad_()
    expected = torch.stack([network(batch) for batch in images])
    batch_norm = torch.batch_norm

    def check_layout(input, *arguments):
        assert input.is_contiguous()
        return batch_norm(input, *arguments)

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch, "batch_norm", check_layout)
    actual = vmap(lambda batch: run_layers(network, batch))(images)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), images) for output in (actual, expected)))
