import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from bench.models.architectures.autoencoder import VQAutoencoder, load_autoencoder
from bench.utils.errors import BenchError


@given(st.integers(1, 35), st.integers(1, 35), st.integers(1, 3), st.sampled_from([1, 3]))
def test_reconstruction_has_the_input_shape_and_range(height, width, downsamples, channels):
    images = torch.rand(2, channels, height, width)
    reconstruction = VQAutoencoder(channels, 16, 8, 4, downsamples)(images)
    assert reconstruction.shape == images.shape
    assert 0 <= reconstruction.min() <= reconstruction.max() <= 1


def test_training_uses_the_nearest_codes_and_passes_the_gradient_straight_through(images):
    autoencoder = VQAutoencoder(3, 16, 8, 4)
    autoencoder.codebook.data.normal_(0, 0.3)
    reconstruction, latents, codes, indices = autoencoder.reconstruct_for_training(images)
    assert torch.equal(indices, (latents[:, None] - autoencoder.codebook).norm(dim=2).argmin(1))
    assert torch.equal(codes, autoencoder.codebook[indices])
    torch.testing.assert_close(reconstruction.clamp(0, 1), autoencoder(images))
    reconstruction.square().sum().backward()
    assert autoencoder.encoder[0].weight.grad.any()
    assert autoencoder.codebook.grad is None


@pytest.mark.parametrize("downsamples", [1, 2, 3])
def test_configuration_is_inferred_from_the_state_dict(downsamples, tmp_path):
    autoencoder = VQAutoencoder(1, 32, 5, 6, downsamples)
    save_file(autoencoder.state_dict(), tmp_path / "vq.safetensors")
    actual = load_autoencoder(tmp_path / "vq.safetensors")
    assert (actual.channels, actual.stride) == (1, 2**downsamples)
    torch.testing.assert_close(actual.state_dict(), autoencoder.state_dict(), rtol=0, atol=0)


def test_invalid_configurations_and_files_are_rejected(tmp_path):
    with pytest.raises(BenchError, match=r"width=24.*multiple of 16"):
        VQAutoencoder(width=24)
    save_file({"weight": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(BenchError, match="contains no autoencoder"):
        load_autoencoder(tmp_path / "other.safetensors")
