"""Find the parts of a vision transformer, whichever library implements it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from bench.models.clip.image_tower import ClassTokenBlock


@dataclass(frozen=True)
class ViTLayers:
    """The layers of a ViT that classifies its class token and encodes positions only in its input tokens.

    Such a network accepts any number of tokens after `embedding`, so a method may insert or remove some.

    Attributes:
        embedding: The layer that returns the position-encoded tokens, of shape (images, tokens, width).
        blocks: The transformer blocks.
        norms: The first normalization layer of each block, followed by the final one of the network.
        last_attention: The attention layer of the last block.
        prefix_count: The number of tokens before the patches. The first is the class token.
    """

    embedding: nn.Module
    blocks: Sequence[nn.Module]
    norms: Sequence[nn.Module]
    last_attention: nn.Module
    prefix_count: int


def find_vit_layers(network: nn.Module) -> ViTLayers | None:
    """Return the layers of the only such ViT in `network`, from timm, torchvision, transformers or open_clip."""
    matches = [layers for module in network.modules() if (layers := _match_vit(module))]
    return matches[0] if len(matches) == 1 else None


def _match_vit(module: Any) -> ViTLayers | None:
    # Match known classes: Swin, BEiT and EVA have a similar structure, but their blocks depend on the token count.
    if _is_instance(module, "timm.VisionTransformer"):
        has_plain_blocks = all(
            _is_instance(block, "timm.Block") and _is_instance(block.attn, "timm.Attention") for block in module.blocks
        )
        if has_plain_blocks and module.cls_token is not None and module.global_pool == "token":
            return _collect_layers(
                module.patch_drop, module.blocks, "norm1", "attn", module.norm, module.num_prefix_tokens
            )
    elif _is_instance(module, "torchvision.VisionTransformer"):
        encoder = module.encoder
        return _collect_layers(encoder.dropout, encoder.layers, "ln_1", "self_attention", encoder.ln)
    elif (is_deit := _is_instance(module, "transformers.DeiTModel")) or _is_instance(module, "transformers.ViTModel"):
        return _collect_layers(
            module.embeddings, module.layers, "layernorm_before", "attention", module.layernorm, 1 + is_deit
        )
    elif _is_instance(module, "open_clip.VisionTransformer"):
        blocks = module.transformer.resblocks
        has_plain_blocks = all(
            isinstance(block, ClassTokenBlock) or _is_instance(block, "open_clip.ResidualAttentionBlock")
            for block in blocks
        )
        if has_plain_blocks and module.pool_type == "tok" and module.attn_pool is None:
            return _collect_layers(module.patch_dropout, blocks, "ln_1", "attn", module.ln_post)
    return None


def _is_instance(module: nn.Module, qualified_name: str) -> bool:
    """Return whether `module` is an instance of "LIBRARY.CLASS", without importing the library."""
    return any(f"{base.__module__.partition('.')[0]}.{base.__name__}" == qualified_name for base in type(module).mro())


def _collect_layers(
    embedding: nn.Module, blocks: Any, norm_name: str, attention_name: str, final_norm: nn.Module, prefix_count: int = 1
) -> ViTLayers:
    norms = [*(getattr(block, norm_name) for block in blocks), final_norm]
    return ViTLayers(embedding, list(blocks), norms, getattr(blocks[-1], attention_name), prefix_count)


def find_transformer_blocks(network: nn.Module) -> list[nn.Module]:
    """Return the items of module lists that have an attention layer and a LayerNorm as children.

    The attribute names differ between timm, torchvision and transformers, but this structure does not.
    """
    containers = [module for module in network.modules() if isinstance(module, nn.Sequential | nn.ModuleList)]
    return [
        block
        for container in containers
        for block in container.children()
        if _list_attention_layers(block) and any(isinstance(layer, nn.LayerNorm) for layer in block.children())
    ]


def find_attention_weights(network: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the module and the attribute name of each projection matrix in the blocks' attention layers."""
    weights = [
        (layer, name)
        for block in find_transformer_blocks(network)
        for attention in _list_attention_layers(block)
        for layer in attention.modules()
        for name, _ in layer.named_parameters(recurse=False)
        if name == ("weight" if isinstance(layer, nn.Linear) else "in_proj_weight")
    ]
    return list(dict.fromkeys(weights))  # blocks may share a layer


def _list_attention_layers(block: nn.Module) -> list[nn.Module]:
    return [layer for layer in block.children() if "Attention" in type(layer).__name__]
