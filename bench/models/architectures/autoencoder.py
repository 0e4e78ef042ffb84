"""The vector-quantized autoencoder that TTCP++ applies before its classifier."""

from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models.architectures.blocks import GroupNorm
from bench.models.weights import StateDict, load_strictly, read_weights, select_prefix
from bench.utils.errors import BenchError

GROUP_COUNT = 8


class AutoencoderBlock(nn.Module):
    """A pre-activation residual block with a 3×3 and a 1×1 convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = GroupNorm(GROUP_COUNT, width), nn.Conv2d(width, width, 3, padding=1)
        self.norm2, self.conv2 = GroupNorm(GROUP_COUNT, width), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(F.relu(self.norm2(self.conv1(F.relu(self.norm1(x))))))


def _make_norm_relu(width: int) -> list[nn.Module]:
    return [GroupNorm(GROUP_COUNT, width), nn.ReLU()]


class VQAutoencoder(nn.Module):
    """Reconstruct images in [0, 1] from a grid of codebook vectors.

    Args:
        channels: The number of image channels.
        width: The number of channels in the residual blocks.
        codes: The number of codebook vectors. With 0, the autoencoder does not quantize.
        code_size: The length of each codebook vector.
        downsamples: How many times the encoder halves the resolution.
    """

    def __init__(
        self, channels: int = 3, width: int = 128, codes: int = 512, code_size: int = 512, downsamples: int = 2
    ) -> None:
        super().__init__()
        width_multiple = GROUP_COUNT * min(downsamples, 2)
        if min(width, codes + 1, code_size, downsamples) < 1 or width % width_multiple:
            raise BenchError(
                f"The autoencoder has {width=}, {codes=}, {code_size=} and {downsamples=}. Use positive values "
                f"(codes may be 0), and a width that is a multiple of {max(width_multiple, GROUP_COUNT)}."
            )
        self.channels, self.stride = channels, 2**downsamples
        downsampling: list[nn.Module] = []
        upsampling: list[nn.Module] = []
        for outer, inner in pairwise([channels, *[width // 2] * (downsamples - 1), width]):
            downsampling += [*(_make_norm_relu(outer) if downsampling else ()), nn.Conv2d(outer, inner, 4, 2, 1)]
            upsampling = [*_make_norm_relu(inner), nn.ConvTranspose2d(inner, outer, 4, 2, 1), *upsampling]
        blocks = AutoencoderBlock(width), AutoencoderBlock(width)
        self.encoder = nn.Sequential(*downsampling, *blocks, *_make_norm_relu(width), nn.Conv2d(width, code_size, 1))
        self.decoder = nn.Sequential(
            nn.Conv2d(code_size, width, 1), AutoencoderBlock(width), AutoencoderBlock(width), *upsampling
        )
        self.codebook = nn.Parameter(torch.empty(codes, code_size).uniform_(-1, 1) / max(codes, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.reconstruct_unclamped(images).clamp(0, 1)

    def reconstruct_unclamped(self, images: Tensor) -> Tensor:
        """Return the reconstruction before it is clamped to [0, 1]."""
        latents = self._encode(images)
        if len(self.codebook):
            latents = F.embedding(self._find_nearest_codes(latents), self.codebook)
        return self._decode(latents, images)

    def reconstruct_for_training(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Reconstruct `images` with a straight-through gradient estimator.

        Returns:
            The unclamped reconstruction; then, with one row per grid position, the encoder's output, the nearest
            codebook vector and that vector's index.
        """
        latents = self._encode(images)
        indices = self._find_nearest_codes(latents)
        codes = F.embedding(indices, self.codebook)
        reconstruction = self._decode(latents + (codes - latents).detach(), images)
        return reconstruction, latents.flatten(0, 2), codes.flatten(0, 2), indices.flatten()

    def _encode(self, images: Tensor) -> Tensor:
        """Return latent vectors of shape (batch, rows, columns, code_size)."""
        bottom_padding, right_padding = (-length % self.stride for length in images.shape[2:])
        if bottom_padding or right_padding:
            images = F.pad(images, (0, right_padding, 0, bottom_padding), mode="replicate")
        return self.encoder(2 * images - 1).movedim(1, -1)

    @torch.no_grad()
    def _find_nearest_codes(self, latents: Tensor) -> Tensor:
        # Use fp32 even when training in bf16, whose rounding error exceeds the distance between codes.
        with torch.autocast(latents.device.type, enabled=False):
            return F.linear(latents.float(), -2 * self.codebook, self.codebook.square().sum(1)).argmin(-1)

    def _decode(self, latents: Tensor, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        return self.decoder(latents.movedim(-1, 1))[:, :, :height, :width] / 2 + 0.5


def load_autoencoder(path: Path) -> VQAutoencoder:
    """Load an autoencoder in eval mode from its own state dict file, or from a checkpoint that contains one."""
    state_dict = read_weights(path)
    return restore_autoencoder(select_prefix("autoencoder.", state_dict) or state_dict, path)


def restore_autoencoder(state_dict: StateDict, path: Path) -> VQAutoencoder:
    """Infer an autoencoder's configuration from `state_dict` and load it. `path` is used in error messages."""
    try:
        (codes, code_size), channels = state_dict["codebook"].shape, state_dict["encoder.0.weight"].shape[1]
        width = state_dict["decoder.0.weight"].shape[0]
    except KeyError, IndexError, ValueError:
        raise BenchError(f"{path} contains no autoencoder. Use one from `bench train --recipe ttcp++`.") from None
    downsamples = sum(tensor.shape[2:] == (4, 4) for tensor in select_prefix("encoder.", state_dict).values())
    with torch.random.fork_rng(devices=[]):
        autoencoder = VQAutoencoder(channels, width, codes, code_size, downsamples)
    load_strictly(autoencoder, state_dict, f"{path} does not match the VQ autoencoder")
    return autoencoder.eval()
