"""A Gaussian scale mixture over clean image patches, and its fit by expectation maximization (EM).

A patch is a row of `channels × PATCH_SIZE²` values, from which each channel's mean has been subtracted. Under component
k and scale s, it is Gaussian with mean zero and the covariance `SCALES[s]` × that of component k.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

PATCH_SIZE = 6
SCALES = tuple(3.0**exponent for exponent in range(-5, 3))
QUANTIZATION_VARIANCE = 1.5e-6  # of 8-bit pixels in [0, 1], rounded up
SELECTION_RANK = 32  # the number of eigenvectors per component that `select_components` evaluates
MAX_COMPONENTS = 32
MIN_PATCHES_PER_DIMENSION = 10  # per component, on average
EM_STEPS, FULL_EM_STEPS = 14, 2  # only the last `FULL_EM_STEPS` use all patches; the others use a third


@dataclass(frozen=True)
class PatchMixture:
    """The parameters of the mixture.

    Attributes:
        log_weights: The log-probability of each pair, of shape (components, scales).
        eigenvalues: Those of each covariance in descending order, of shape (components, dimensions).
        eigenvectors: A tensor of shape (components, patch values, dimensions). They exclude the channel means.
    """

    log_weights: Tensor
    eigenvalues: Tensor
    eigenvectors: Tensor

    @property
    def channel_count(self) -> int:
        """The number of channels in a patch."""
        return self.eigenvectors.shape[1] // PATCH_SIZE**2

    def copy_to(self, device: torch.device) -> PatchMixture:
        """Return this mixture on `device`."""
        return PatchMixture(self.log_weights.to(device), self.eigenvalues.to(device), self.eigenvectors.to(device))

    @cached_property
    def variances(self) -> Tensor:
        """The variance along each eigenvector, of shape (components, scales, dimensions)."""
        return self.eigenvalues[:, None] * self.eigenvalues.new_tensor(SCALES)[:, None] + QUANTIZATION_VARIANCE

    @cached_property
    def minor_directions(self) -> Tensor:
        """The half of the principal directions in which clean patches vary least, as columns."""
        weighted_variances = (self.log_weights.exp()[..., None] * self.variances).sum(1, keepdim=True)
        covariance = ((self.eigenvectors * weighted_variances) @ self.eigenvectors.mT).sum(0)
        directions = torch.linalg.eigh(covariance.cpu().double()).eigenvectors[:, self.channel_count :]
        return directions[:, : directions.shape[1] // 2].to(covariance)

    @cached_property
    def _leading_eigenvectors(self) -> Tensor:
        return self.eigenvectors[..., :SELECTION_RANK].mT.flatten(0, 1)

    def select_components(self, patches: Tensor, noise_variance: float) -> tuple[Tensor, Tensor]:
        """Return the most probable component and scale index of each of `patches`, under white noise.

        The eigenvalues after the first `SELECTION_RANK` are approximated by their mean.
        """
        leading, trailing = (self.variances + noise_variance).tensor_split([SELECTION_RANK], 2)
        tail = trailing.mean(2, keepdim=True)
        log_determinants = leading.log().sum(2, keepdim=True) + trailing.shape[2] * tail.log()
        offsets, coefficients = self.log_weights[..., None] - log_determinants / 2, 0.5 / tail - 0.5 / leading
        indices = []
        for chunk in patches.split(256 if patches.is_cpu else 32_768):  # on a CPU, the products then fit in its cache
            squares = (self._leading_eigenvectors @ chunk.T).square_().unflatten(0, (-1, SELECTION_RANK))
            scores = torch.addcmul(offsets, chunk.square().sum(1), -0.5 / tail).baddbmm_(coefficients, squares)
            components = scores.amax(1).max(0).indices
            indices.append((components, scores[components, :, torch.arange(len(chunk))].argmax(1)))
        components, scale_indices = map(torch.cat, zip(*indices, strict=True))
        return components, scale_indices


class Groups:
    """A partition of rows by `keys`, which are integers from 0."""

    def __init__(self, keys: Tensor) -> None:
        self._order, self._sizes = keys.argsort(stable=True), keys.bincount().tolist()
        self._inverse_order = self._order.argsort()

    def split(self, rows: Tensor) -> Iterable[tuple[int, Tensor]]:
        """Yield each key that occurs, with its `rows`."""
        return ((key, group) for key, group in enumerate(rows[self._order].split(self._sizes)) if len(group))

    def apply(self, function: Callable[[int, Tensor], Tensor], rows: Tensor) -> Tensor:
        """Call `function(key, group)` on each group of `rows`, and return the output rows in the order of `rows`."""
        return torch.cat([function(key, group) for key, group in self.split(rows)])[self._inverse_order]


def center_patches(patches: Tensor) -> Tensor:
    """Convert `patches` of shape (patches, channels, height, width) to rows without their channel means."""
    return (patches - patches.mean((2, 3), keepdim=True)).flatten(1)


def fit_mixture(patches: Tensor) -> PatchMixture:
    """Fit a mixture to `patches`, the rows of `center_patches` on the CPU, by EM with hard assignments."""
    patches = patches[torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))]
    component_count = min(max(len(patches) // (MIN_PATCHES_PER_DIMENSION * patches.shape[1]), 1), MAX_COMPONENTS)
    # Initially, a component has the patches whose direction is closest to that of one patch with some contrast.
    energies = patches.square().mean(1) + QUANTIZATION_VARIANCE
    is_typical = energies >= energies.mean() / 4
    directions = torch.nn.functional.normalize(patches[is_typical][:component_count])
    components = (patches @ directions.T).abs().argmax(1)
    scale_indices = ((energies / energies.mean()).log()[:, None] - torch.tensor(SCALES).log()).abs().argmin(1)
    mixture = _estimate_parameters(patches, components, scale_indices)
    for step in range(EM_STEPS):
        sample = patches if step >= EM_STEPS - FULL_EM_STEPS else patches[: len(patches) // 3 + 1]
        mixture = _estimate_parameters(sample, *mixture.select_components(sample, noise_variance=0))
    return mixture


def _estimate_parameters(patches: Tensor, components: Tensor, scale_indices: Tensor) -> PatchMixture:
    """Return the mixture of maximum likelihood for these assignments, without the components that have no patch."""
    groups = Groups(components)
    centering = torch.eye(PATCH_SIZE**2) - 1 / PATCH_SIZE**2
    basis = torch.block_diag(*[torch.linalg.eigh(centering).eigenvectors[:, 1:]] * (patches.shape[1] // PATCH_SIZE**2))
    normalized = patches * torch.tensor(SCALES).rsqrt()[scale_indices, None]
    covariances = torch.stack([group.T @ group / len(group) for _, group in groups.split(normalized)])
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ covariances @ basis)
    counts = torch.stack([group.bincount(minlength=len(SCALES)) + 1 for _, group in groups.split(scale_indices)])
    return PatchMixture((counts / counts.sum()).log(), eigenvalues.flip(1).clamp(min=0), basis @ eigenvectors.flip(2))
