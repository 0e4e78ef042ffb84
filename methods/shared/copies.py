"""Episodic adaptation in batches: write an update for one image, and run it independently for many at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

import bench
from bench.utils.fast_paths import is_out_of_memory
from bench.utils.torch_internals import foreach_add_, get_parameter_table, tree_map

# Input pixels per forward pass: enough to saturate a GPU, and few enough to stay in a CPU's cache.
MAX_PIXELS_PER_CHUNK = {"cpu": 48 * 32 * 32, "mps": 512 * 32 * 32, "cuda": 4096 * 32 * 32}
# Below this size, the host's overhead costs more than cache misses, so chunks are 8 times as large.
SMALL_MODEL_PARAMETER_COUNT = 200_000


class PerSampleParameters:
    """An independent copy of some of a model's parameters for each sample. A step leaves the model unchanged.

    Args:
        model: The model, which is frozen.
        modules: The submodules of `model` whose parameters are copied.
        count: The number of samples.
    """

    def __init__(self, model: bench.Model, modules: Sequence[nn.Module], count: int) -> None:
        self.model = model.requires_grad_(False)
        self._uses_vmap = count > 1 or model.mean.is_cuda
        originals = [parameter for module in modules for parameter in module.parameters()]
        self._copies = {original: self._copy_parameter(original, count).requires_grad_() for original in originals}
        self._bindings: list[tuple[dict[str, Any], str, nn.Parameter]] = [
            (table, name, parameter)
            for table in map(get_parameter_table, model.modules())
            for name, parameter in table.items()
            if parameter in self._copies
        ]

    def step(self, objective: Callable[..., Any], *inputs: Tensor, lr: float) -> list[Tensor]:
        """Take one SGD step per sample.

        Args:
            objective: Takes one sample's row of each input. Returns a loss, or a tuple of a loss and other tensors.
            inputs: Tensors with one row per sample.
            lr: The learning rate.

        Returns:
            The other tensors that `objective` returned, each stacked over the samples and detached.
        """
        outputs = self._map(objective, inputs)
        losses, *other_outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        copies = list(self._copies.values())
        # Each loss depends only on its sample's copy, so the gradient of the sum is the per-sample gradient.
        gradients = torch.autograd.grad(losses.sum(), copies, materialize_grads=True)
        with torch.no_grad():
            foreach_add_(copies, gradients, alpha=-lr)
        return [output.detach() for output in other_outputs]

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Return the logits of each image under that sample's parameters."""
        return self._map(lambda image: self.model(image[None])[0], (images,))

    @torch.no_grad()
    def write_to_model(self) -> None:
        """Overwrite the model's weights with the only copy. `count` must be 1."""
        for original, copy in self._copies.items():
            original.copy_(copy.view_as(original))

    def _map(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any:
        def call_with_copies(copies: list[Tensor], *rows: Tensor) -> Any:
            with self._substitute_parameters(dict(zip(self._copies, copies, strict=True))):
                return function(*rows)

        copies = list(self._copies.values())
        if self._uses_vmap:
            return vmap(call_with_copies, randomness="error")(copies, *inputs)
        return tree_map(lambda output: output[None], call_with_copies(copies, *(tensor[0] for tensor in inputs)))

    def _copy_parameter(self, parameter: Tensor, count: int) -> Tensor:
        if self._uses_vmap:
            return parameter.expand(count, *parameter.shape).clone()
        # Match the images' memory format, or every convolution and every update would convert the kernel.
        is_channels_last = self.model.channels_last and parameter.dim() == 4
        return parameter.clone(memory_format=torch.channels_last if is_channels_last else torch.preserve_format)

    @contextmanager
    def _substitute_parameters(self, replacements: dict[nn.Parameter, Tensor]) -> Iterator[None]:
        """Swap parameters as `functional_call` does, without its traversal of the whole model on every call."""
        try:
            for table, name, parameter in self._bindings:
                table[name] = replacements[parameter]
            yield
        finally:
            for table, name, parameter in self._bindings:
                table[name] = parameter


def map_in_chunks(adapt_images: Callable[..., Any], model: bench.Model, views: int) -> Callable[..., Any]:
    """Wrap a function so that it runs on chunks of a batch, whose size is halved after an out-of-memory error.

    Args:
        adapt_images: Takes images and other tensors with one row per image. Returns such tensors.
        model: The model that `adapt_images` runs. Its size and the device set the initial chunk size.
        views: The number of views of one image in a forward pass.

    Returns:
        A function with the arguments of `adapt_images`, which concatenates the chunks' outputs.
    """
    step = bench.graphed(adapt_images)
    is_small = sum(parameter.numel() for parameter in model.network.parameters()) < SMALL_MODEL_PARAMETER_COUNT
    max_chunk_size: int | None = None

    def run_chunks(images: Tensor, *tensors: Tensor) -> Any:
        nonlocal max_chunk_size, step
        if max_chunk_size is None:
            max_pixels = MAX_PIXELS_PER_CHUNK[images.device.type] * (8 if is_small else 1)
            max_chunk_size = max(1, max_pixels // (views * images[0, 0].numel()))
        while True:
            chunk_count = -(-len(images) // max_chunk_size)
            chunks = zip(*(tensor.chunk(chunk_count) for tensor in (images, *tensors)), strict=True)
            try:
                return tree_map(lambda *outputs: torch.cat(outputs), *[step(*chunk) for chunk in chunks])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or min(max_chunk_size, len(images)) == 1:
                    raise
            max_chunk_size, step = min(max_chunk_size, len(images)) // 2, bench.graphed(adapt_images)

    return run_chunks
