"""Read and change the tokens inside a ViT during a forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import Tensor, nn

import bench
from bench.models.vision_transformer import ViTLayers, find_vit_layers
from bench.utils.errors import ContractError


def get_vit_layers(model: bench.Model) -> ViTLayers:
    """Return the layers of the ViT in `model`. Requires the need `class-token`."""
    if layers := find_vit_layers(model.network):
        return layers
    raise ContractError('This model has no class token. Declare it with @bench.method(..., needs=["class-token"]).')


def replace_tokens(vit: ViTLayers, transform: Callable[[Tensor], Tensor]) -> AbstractContextManager[object]:
    """Return a context in which `vit` continues with `transform(tokens)` after it has added the position encoding."""
    return vit.embedding.register_forward_hook(lambda layer, inputs, tokens: transform(tokens))


@contextmanager
def record_outputs(
    layers: Sequence[nn.Module], select: Callable[[Tensor], Tensor] = lambda output: output
) -> Iterator[list[Tensor]]:
    """Yield a list that receives `select(output)` for each call of one of `layers`, in call order."""
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, inputs, output: outputs.append(select(output))))
        yield outputs
