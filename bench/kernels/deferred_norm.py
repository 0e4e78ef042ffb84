"""Defer a normalization until its first use, so that a shortcut and a ReLU can be fused into its kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from bench.utils.torch_internals import has_global_hooks, has_hooks, tree_map_only

# The layers of these modules pass a normalization's output only to `+`, to tensor methods and to torch's functions.
_COMPATIBLE_MODULES = (
    "torch.nn.modules.",
    "bench.models.",
    "timm.models.resnet",
    "timm.layers.adaptive_avgmax_pool",
    "torchvision.models.resnet",
)


def can_defer_norms(network: nn.Module) -> bool:
    """Return whether all the code in `network` accepts a `DeferredNorm` in place of a tensor."""
    return not has_global_hooks() and all(map(_hides_norm_outputs, network.modules()))


def _hides_norm_outputs(layer: nn.Module) -> bool:
    is_compatible = type(layer).__module__.startswith(_COMPATIBLE_MODULES) and "forward" not in vars(layer)
    # Methods hook the inputs of layers with weights, which follow an activation or a convolution, not a normalization.
    observes_norm = has_hooks(layer, "forward_pre") and not hasattr(layer, "weight")
    return is_compatible and not observes_norm and not has_hooks(layer, "forward", "backward", "backward_pre")


def has_same_layout(tensor: Tensor, other: Tensor) -> bool:
    """Return whether a kernel can address both tensors with the same offsets."""
    return (tensor.shape, tensor.stride(), tensor.dtype) == (other.shape, other.stride(), other.dtype)


class DeferredNorm:
    """A proxy for the tensor `layer(relu=False)`.

    Args:
        layer: Runs the kernel.
        accepts_shortcut: Returns whether `layer` can add the given tensor, passed as `shortcut`.
    """

    def __init__(
        self, layer: Callable[..., Tensor], accepts_shortcut: Callable[[Tensor], bool] = lambda shortcut: False
    ) -> None:
        self._layer, self._accepts_shortcut = layer, accepts_shortcut
        self._output: Tensor | None = None

    def materialize(self) -> Tensor:
        """Return the tensor, which the first call computes."""
        if self._output is None:
            self._output = self._layer(relu=False)
        return self._output

    def _apply_relu(self, inplace: bool = False) -> Tensor:
        if self._output is not None:
            return F.relu(self._output, inplace)
        output = self._layer(relu=True)
        if inplace:
            self._output = output
        return output

    def __add__(self, other: Any) -> Any:
        other = materialize_tensors(other)
        if self._output is None and isinstance(other, Tensor) and self._accepts_shortcut(other):
            return DeferredNorm(partial(self._layer, shortcut=other))
        return self.materialize() + other

    def __getattr__(self, name: str) -> Any:
        return getattr(self.materialize(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.relu:
            return cls._apply_relu(*args, **kwargs or {})
        return function(*materialize_tensors(args), **materialize_tensors(kwargs or {}))


def materialize_tensors(tree: Any) -> Any:
    """Replace each `DeferredNorm` in the nested containers `tree` by its tensor."""
    return tree_map_only(DeferredNorm, DeferredNorm.materialize, tree)
