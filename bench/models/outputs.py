"""Extract a batch of logits from whatever a network returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.kernels import run_layers
from bench.utils.errors import BenchError

type OutputPath = tuple[Any, ...]
MAX_OUTPUT_DEPTH = 2
OUTPUT_HINT = 'Return one tensor of logits, or a dict that has them under the key "logits".'


@dataclass(frozen=True)
class OutputFormat:
    """How a network returns its logits.

    Attributes:
        eval_path: The indices, keys or attribute names that lead to the logits in eval mode.
        train_path: The same in train mode, or None if the logits could not be identified there.
        is_dense: Whether there are logits for each pixel, which are upsampled to the size of the input.
        is_binary: Whether the only logit is the log-odds of the second of two classes.
        needs_two_images: Whether the network loses the batch dimension, or fails, on a single image.
    """

    eval_path: OutputPath = ()
    train_path: OutputPath | None = ()
    is_dense: bool = False
    is_binary: bool = False
    needs_two_images: bool = False

    def run_module(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """Return the output tensor of a network, or of one of its branches, with one row per row of `inputs`."""
        if self.needs_two_images and len(inputs) == 1:
            # A duplicate changes neither the mean nor the variance that BatchNorm normalizes with.
            return self.run_module(module, torch.cat([inputs, inputs]))[:1]
        output = run_layers(module, inputs)
        if isinstance(output, Tensor) or self.eval_path == self.train_path == ():
            return output
        # A network that returns a plain tensor in eval mode gets here only if some submodule is in train mode.
        path = self.train_path if module.training or not self.eval_path else self.eval_path
        if not path:
            raise BenchError(f"Cannot identify the logits that the network returns in train mode. {OUTPUT_HINT}")
        return reduce(_get_child, path, output)

    def convert_logits(self, logits: Tensor, image_shape: torch.Size | None = None) -> Tensor:
        """Return `logits` with a class dimension, two classes if `is_binary`, and `image_shape` if `is_dense`."""
        if logits.ndim == (3 if self.is_dense else 1):
            logits = logits[:, None]
        if self.is_dense and logits.ndim == 4 and image_shape not in (None, logits.shape[2:]):
            logits = F.interpolate(logits, image_shape, mode="bilinear")
        # The softmax of (-z / 2, z / 2) is the sigmoid of z.
        return torch.cat([-logits, logits], 1) / 2 if self.is_binary else logits


def _get_child(output: Any, key: Any) -> Any:
    return output[key] if isinstance(key, int) or isinstance(output, Mapping) else getattr(output, key)


def list_output_tensors(output: Any, path: OutputPath = ()) -> Iterator[tuple[OutputPath, Tensor]]:
    """Yield the path and the value of each floating-point tensor in nested tuples, lists, mappings and objects."""
    if isinstance(output, Tensor):
        if output.is_floating_point():
            yield path, output
        return
    if isinstance(output, Mapping):
        keys = list(output)
    elif hasattr(output, "logits"):
        keys = ["logits"]
    elif isinstance(output, tuple | list):
        keys = list(getattr(output, "_fields", range(len(output))))
    else:
        keys = list(getattr(output, "__dict__", ()))
    for key in keys if len(path) < MAX_OUTPUT_DEPTH else ():
        yield from list_output_tensors(_get_child(output, key), (*path, key))
