"""Train a recipe's autoencoder: a VQ autoencoder on clean images, or an unquantized one that removes Gaussian noise."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from bench.models.architectures.autoencoder import VQAutoencoder, load_autoencoder
from bench.runtime.global_state import GlobalStateGuard
from bench.training.loop import TrainingLoop, get_resume_path
from bench.training.recipes import TrainingSettings
from bench.training.training_set import TrainingSet
from bench.utils.fast_paths import run_with_fallback
from bench.utils.files import get_cache_directory, hash_json, lock_file, write_atomically

_COMMON_SETTINGS = ("batch_size", "autoencoder_epochs", "autoencoder_lr", "width", "code_size", "downsamples")
_SETTINGS_BY_KIND = {"vq": ("codes", "commitment", "reconstruction_weight"), "denoising": ("input_noise",)}


def build_autoencoder(kind: str, channels: int, settings: TrainingSettings) -> VQAutoencoder:
    """Return a randomly initialized autoencoder. `kind` is "vq" or "denoising"."""
    code_count = settings.codes if kind == "vq" else 0
    return VQAutoencoder(channels, settings.width, code_count, settings.code_size, settings.downsamples)


@dataclass(frozen=True)
class AutoencoderJob:
    """The training of an autoencoder. Its result is cached, and shared by all jobs with the same `description`."""

    kind: str
    training_set: TrainingSet
    settings: TrainingSettings
    device: torch.device
    seed: int
    precision: str

    @property
    def description(self) -> dict[str, Any]:
        """Every input that determines the weights. Its keys are stored, and its hash names the cached file."""
        settings = {name: getattr(self.settings, name) for name in _COMMON_SETTINGS + _SETTINGS_BY_KIND[self.kind]}
        return {"data": self.training_set.description, "seed": self.seed, "precision": self.precision} | settings

    @property
    def dependency_path(self) -> Path:
        """The file in which the trained weights are cached."""
        return get_cache_directory() / "models" / "parts" / f"autoencoder-{hash_json(self.description)}.safetensors"

    def run(self) -> VQAutoencoder:
        """Return the trained autoencoder, and train it first unless it is cached."""
        resume_path = get_resume_path(self.description)
        with lock_file(resume_path, "another training of the autoencoder"):
            if not self.dependency_path.exists():
                autoencoder = run_with_fallback(lambda: self._train_autoencoder(resume_path))
                with write_atomically(self.dependency_path) as temporary_path:
                    temporary_path.write_bytes(save(autoencoder.cpu().state_dict()))
                resume_path.unlink(missing_ok=True)
        return load_autoencoder(self.dependency_path)

    def estimate_seconds(self) -> float:
        """Return the estimated training time in seconds."""
        return run_with_fallback(lambda: self._build_loop()[1].estimate_seconds())

    def _train_autoencoder(self, resume_path: Path) -> VQAutoencoder:
        with GlobalStateGuard(self.seed, self.device).activate():
            autoencoder, loop = self._build_loop()
            loop.run(resume_path)
        return autoencoder

    def _build_loop(self) -> tuple[VQAutoencoder, TrainingLoop]:
        settings, data = self.settings, self.training_set
        autoencoder = build_autoencoder(self.kind, data.preprocess.channels, settings)
        loss = AutoencoderLoss(autoencoder, settings, data, self.precision).to(self.device)
        settings = replace(settings, epochs=settings.autoencoder_epochs, lr=settings.autoencoder_lr)
        settings = replace(settings, optimizer="adam", weight_decay=0.0, schedule="cosine")
        title, draw_count = f"Training the autoencoder on {data.name}", data.augmentation.draw_count
        return autoencoder, TrainingLoop(
            title, loss, loss, draw_count, data, settings, self.seed, loss.reset_unused_codes
        )


class AutoencoderLoss(nn.Module):
    """The autoencoder's loss. It is a module so that its buffers are saved and resumed with the weights.

    Attributes:
        uses: 1 for each code that was selected since the last reset, and otherwise 0.
        recent: One encoder output of the latest batch per code, which replaces the code if it is unused.
    """

    uses: Tensor
    recent: Tensor

    def __init__(
        self, autoencoder: VQAutoencoder, settings: TrainingSettings, data: TrainingSet, precision: str
    ) -> None:
        super().__init__()
        self.autoencoder, self.settings, self.training_set, self.precision = autoencoder, settings, data, precision
        self.register_buffer("uses", torch.zeros(len(autoencoder.codebook)))
        self.register_buffer("recent", torch.zeros_like(autoencoder.codebook))

    def forward(self, pixels: Tensor, _labels: Tensor, draws: Tensor) -> Tensor:
        images = self.training_set.augment_images(self.training_set.convert_pixels(pixels), draws)
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, self.precision == "bf16", cache_enabled=False):
            if not len(self.uses):
                noisy_images = (images + self.settings.input_noise * torch.randn_like(images)).clamp(0, 1)
                return F.mse_loss(self.autoencoder.reconstruct_unclamped(noisy_images).float(), images)
            reconstruction, latents, codes, indices = self.autoencoder.reconstruct_for_training(images)
        latents = latents.float()
        self.uses.index_fill_(0, indices, 1)
        sample_indices = torch.linspace(0, len(latents) - 1, len(self.recent), device=images.device).long()
        self.recent.copy_(latents.detach()[sample_indices])
        return (
            self.settings.reconstruction_weight * F.mse_loss(reconstruction.float(), images)
            + F.mse_loss(codes, latents.detach())
            + self.settings.commitment * F.mse_loss(latents, codes.detach())
        )

    @torch.no_grad()
    def reset_unused_codes(self, epoch: int, step: int) -> None:
        """Replace unused codes by recent encoder outputs, after the first step and after each epoch."""
        if step == (0 if epoch else 1):
            codebook = self.autoencoder.codebook
            codebook.copy_(torch.where(self.uses[:, None] > 0, codebook, self.recent))
            self.uses.zero_()
