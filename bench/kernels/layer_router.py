"""Intercept the calls of a network's layers, so that kernels can replace them."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from bench.kernels.deferred_norm import materialize_tensors
from bench.utils.torch_internals import get_active_transforms, has_function_mode


class LayerRouter(TorchFunctionMode):
    """Replace the calls that a kernel supports. With `defer_norms`, a normalization returns a `DeferredNorm`.

    Attributes:
        handlers: The replacement of each function. It has the same signature, and returns None for an unsupported call.
        supported_transforms: The stacks of `torch.func` transforms under which the handlers work.
    """

    handlers: ClassVar[dict[Any, Callable[..., Any]]]
    supported_transforms: ClassVar[tuple[list[str], ...]] = ([],)

    def __init__(self, *, defer_norms: bool) -> None:
        super().__init__()
        self._defer_norms = defer_norms

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, handler = kwargs or {}, self.handlers.get(function)
        if handler is None or torch.compiler.is_compiling() or get_active_transforms() not in self.supported_transforms:
            return function(*args, **kwargs)
        args = [materialize_tensors(args[0]), *args[1:]] if args else args
        # An outer mode, such as a method's own moments, must receive the normalizations.
        is_intercepted = function is not torch.conv2d and has_function_mode()
        if is_intercepted or (output := handler(*args, **kwargs)) is None:
            return function(*args, **kwargs)
        return output if self._defer_norms else materialize_tensors(output)
