"""Remove locally white noise and sparse outliers of unknown strength from images, under a `PatchMixture`."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from bench.methods.shared.patch_mixture import PATCH_SIZE, Groups, PatchMixture, center_patches
from bench.utils.errors import BenchError

NOISE_STDS = (0.0, 0.008, 0.015, 0.023, 0.032, 0.042, 0.053, 0.066, 0.08, 0.097, 0.12, 0.15, 0.19, 0.24, 0.3, 0.38)
NOISE_EM_STEPS = 8
MIN_NOISE_STD = 0.012  # an image with less noise is not filtered
STRIDE = 2
OUTLIER_PASSES = 3
OUTLIER_SCORE, OUTLIER_RESIDUAL = 3.5, 0.08  # an outlier exceeds both: in standard deviations, and in pixel values
MIN_OUTLIER_SHARE = 0.002  # in an image with a smaller share, the outliers are taken for details
TILE_SIZE, TILE_MARGIN = 256, 8


class PatchGrid:
    """The patches of images of `shape` at every `STRIDE`-th pixel, after `padding` pixels of reflection."""

    def __init__(self, shape: torch.Size, padding: int) -> None:
        self._channel_count, self._height, self._width = shape[1:]
        self._padding = padding

    def extract_patches(self, images: Tensor) -> Tensor:
        """Return the patches of `images`, of shape (patches of all images, channels, height, width)."""
        padding = self._padding
        sides = padding, padding + self._width % STRIDE, padding, padding + self._height % STRIDE
        windows = functional.pad(images, sides, mode="reflect").unfold(2, PATCH_SIZE, STRIDE)
        return windows.unfold(3, PATCH_SIZE, STRIDE).movedim(1, 3).flatten(0, 2)

    def sum_patches(self, rows: Tensor) -> Tensor:
        """Return images in which each pixel is the sum of its values in `rows`, of shape (images, patches, values)."""
        padding = self._padding
        size = tuple(length + 2 * padding + length % STRIDE for length in (self._height, self._width))
        sums = functional.fold(rows.mT, size, PATCH_SIZE, stride=STRIDE)
        return sums[..., padding : padding + self._height, padding : padding + self._width]


class PatchPosterior:
    """The component, the scale and the noise variance of each patch of `images`, on the grid with `padding`."""

    def __init__(self, mixture: PatchMixture, images: Tensor, padding: int) -> None:
        self._mixture, self._grid = mixture, PatchGrid(images.shape, padding)
        self._image_count, patches = len(images), center_patches(self._grid.extract_patches(images))
        noise_variances = images.new_tensor(NOISE_STDS).square()

        # The energy in the minor directions overestimates the noise, but it suffices to select a component.
        energies = (patches @ mixture.minor_directions).square().mean(1)
        levels = torch.bucketize(energies, (noise_variances[1:] + noise_variances[:-1]) / 2)
        components = Groups(levels).apply(
            lambda level, group: mixture.select_components(group, NOISE_STDS[level] ** 2)[0], patches
        )
        self._groups = Groups(components)
        self._coefficients = self._groups.apply(lambda index, group: group @ mixture.eigenvectors[index], patches)

        variances = mixture.variances[:, None] + noise_variances[:, None, None]  # (components, levels, scales, d)
        offsets = (mixture.log_weights[:, None] - variances.log().sum(3) / 2).flatten(1)
        factors = (-0.5 / variances).flatten(1, 2).mT
        scores = self._groups.apply(
            lambda index, group: torch.addmm(offsets[index], group, factors[index]), self._coefficients.square()
        ).unflatten(1, (len(NOISE_STDS), -1))
        level_scores = scores.amax(2).unflatten(0, (len(images), -1))
        level_probabilities = infer_noise_levels(level_scores)
        scale_indices = scores[torch.arange(len(scores)), level_probabilities.argmax(2).flatten()].argmax(1)
        self._signal_variances = mixture.variances[components, scale_indices]
        self.noise_variances = level_probabilities @ noise_variances
        self._total_variances = self._signal_variances + self.noise_variances.view(-1, 1)

    def _combine_eigenvectors(self, coefficients: Tensor, eigenvectors: Tensor) -> Tensor:
        rows = self._groups.apply(lambda index, group: group @ eigenvectors[index].T, coefficients)
        return rows.unflatten(0, (self._image_count, -1))

    def compute_residuals(self) -> tuple[Tensor, Tensor]:
        """Return each pixel's difference from its prediction by all other pixels, and that in standard deviations."""
        eigenvectors, sum_patches = self._mixture.eigenvectors, self._grid.sum_patches
        gradients = self._combine_eigenvectors(self._coefficients / self._total_variances, eigenvectors)
        precisions = self._combine_eigenvectors(1 / self._total_variances, eigenvectors.square())
        scores = sum_patches(gradients * precisions.rsqrt()) / sum_patches(torch.ones_like(gradients[:1]))
        return sum_patches(gradients) / sum_patches(precisions), scores

    def sum_estimates(self) -> Tensor:
        """Return three weighted sums over each pixel's patches, stacked: of the noise, of its variance, and of 1."""
        gains = self._signal_variances / self._total_variances
        noise = self._combine_eigenvectors(self._coefficients * (1 - gains), self._mixture.eigenvectors)
        # A patch that retains few dimensions gives a more certain estimate.
        weights = 1 / (1 + gains.square().sum(1).view(self._image_count, -1, 1))
        scalars = (
            values.expand(-1, -1, PATCH_SIZE**2) for values in (weights * self.noise_variances[..., None], weights)
        )
        return torch.stack(torch.broadcast_tensors(*map(self._grid.sum_patches, (noise * weights, *scalars))))


def infer_noise_levels(log_likelihoods: Tensor) -> Tensor:
    """Convert `log_likelihoods` of shape (images, patches, levels) to posteriors. EM fits a prior to each image."""
    # The clamp prevents denormal numbers, which are slow.
    likelihoods = (log_likelihoods - log_likelihoods.amax(2, keepdim=True)).clamp(min=-40).exp()
    posterior = functional.normalize(likelihoods, 1, 2)
    for _ in range(NOISE_EM_STEPS):
        posterior = functional.normalize(likelihoods * (posterior.mean(1, keepdim=True) + 1e-6), 1, 2)
    return posterior


def remove_clipping_bias(means: Tensor, stds: Tensor) -> Tensor:
    """Return the pixel values that have these `means` and `stds` after Gaussian noise and clipping to [0, 1]."""

    def compute_bias(distances: Tensor) -> Tensor:
        # A Gaussian that is clipped at its mean has mean / std = 0.683. The exponential is within 0.02 std above that.
        return 0.683 * stds * (-3.5 * (distances / stds.clamp(min=1e-6) - 0.683).clamp(min=0)).exp()

    return (means - compute_bias(means) + compute_bias(1 - means)).clamp(0, 1)


class Restorer:
    """Restore each image independently.

    Args:
        mixture: The prior. One with a single channel is applied to each channel separately.
    """

    def __init__(self, mixture: PatchMixture) -> None:
        self._get_mixture = cache(mixture.copy_to)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Return the restored `images`, a batch of shape (N, C, H, W) in [0, 1]."""
        height, width = images.shape[2:]
        if min(height, width) < PATCH_SIZE:
            return images
        if (length := max(height, width)) > TILE_SIZE:
            dimension, middle = 2 if height == length else 3, length // 2
            first = self(images.narrow(dimension, 0, middle + TILE_MARGIN)).narrow(dimension, 0, middle)
            second = self(images.narrow(dimension, middle - TILE_MARGIN, length - middle + TILE_MARGIN))
            return torch.cat([first, second.narrow(dimension, TILE_MARGIN, length - middle)], dimension)
        mixture = self._get_mixture(images.device)
        if images.shape[1] % mixture.channel_count:
            raise BenchError(
                f"The patch prior has {mixture.channel_count} channels, but the images have {images.shape[1]}. "
                "Set source_images to a positive number, such as 2000, to fit a prior to the training images."
            )
        planes = images.reshape(-1, mixture.channel_count, height, width)
        chunk_size = TILE_SIZE**2 * (1 if images.is_cpu else 16) // (height * width)
        return torch.cat([self._restore_chunk(mixture, chunk) for chunk in planes.split(chunk_size)]).view(images.shape)

    def _restore_chunk(self, mixture: PatchMixture, images: Tensor) -> Tensor:
        images = images.clone()
        sums, noise_stds = images.new_empty(3, *images.shape), images.new_empty(len(images))
        is_outlier, active = torch.zeros_like(images, dtype=torch.bool), torch.arange(len(images), device=images.device)
        for pass_index in range(OUTLIER_PASSES + 1):
            posterior = PatchPosterior(mixture, images[active], padding=2)
            sums[:, active] = posterior.sum_estimates()
            noise_stds[active] = posterior.noise_variances.mean(1).sqrt()
            if pass_index == OUTLIER_PASSES:
                break
            residuals, scores = posterior.compute_residuals()
            is_outlier[active] |= (scores.abs() > OUTLIER_SCORE) & (residuals.abs() > OUTLIER_RESIDUAL)
            has_outliers = is_outlier[active].float().mean((1, 2, 3)) >= MIN_OUTLIER_SHARE
            if not len(active := active[has_outliers]):
                break
            images[active] -= residuals[has_outliers] * is_outlier[active]
        if (is_noisy := noise_stds >= MIN_NOISE_STD).any():
            noisy_images = images[is_noisy]
            diagonal_sums = PatchPosterior(mixture, noisy_images, padding=1).sum_estimates()
            noise, variances, weights = sums[:, is_noisy] + diagonal_sums
            images[is_noisy] = remove_clipping_bias(noisy_images - noise / weights, (variances / weights).sqrt())
        return images.clamp(0, 1)
