"""An image tower with a zero-shot classifier."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.hashing.code import hash_code
from bench.models.weights import hash_weights
from bench.utils.files import hash_json


class ZeroShotClassifier(nn.Module):
    """Map normalized images to the scaled cosine similarities between their features and those of the classes.

    Args:
        visual: An image tower of open_clip.
        feature_count: The size of its output.
        class_count: The number of classes.
        config: A JSON value with everything besides the weights that determines the output of `visual`.

    Attributes:
        tower_hash: Identifies the source image tower, whatever the classes and the templates.
    """

    def __init__(self, visual: nn.Module, feature_count: int, class_count: int, config: Any) -> None:
        super().__init__()
        self.visual, self.head = _skip_unused_tokens(visual), FrozenHead(feature_count, class_count)
        self.tower_hash = hash_json([hash_weights(visual), hash_code(ZeroShotClassifier), config])

    def forward(self, images: Tensor) -> Tensor:
        return self.head(F.normalize(self.visual(images).float()))


class FrozenHead(nn.Linear):
    """A linear layer whose weight, the text tower's output, is a buffer, so that no optimizer receives it."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count, bias=False, device="meta")
        del self.weight
        self.register_buffer("weight", torch.zeros(class_count, feature_count))

    def forward(self, features: Tensor) -> Tensor:
        # The logits of all classes are near 25, where bf16 has steps of 0.125.
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(features.float(), self.weight)


class ClassTokenBlock(nn.Module):
    """The last block of a vision transformer, which computes only the token that the pooling reads."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.ln_1, self.attn, self.ls_1 = block.ln_1, block.attn, block.ls_1
        self.ln_2, self.mlp, self.ls_2 = block.ln_2, block.mlp, block.ls_2

    def forward(self, tokens: Tensor, attn_mask: None = None) -> Tensor:
        normalized_tokens = self.ln_1(tokens)
        attended_token = self.attn(normalized_tokens[:, :1], normalized_tokens, normalized_tokens)
        return finish_block(self, tokens[:, :1], attended_token)


def finish_block(block: Any, tokens: Tensor, attended_tokens: Tensor) -> Tensor:
    """Return the output of a residual `block` for `tokens`, given the output of its attention layer."""
    tokens = tokens + block.ls_1(attended_tokens)
    return tokens + block.ls_2(block.mlp(block.ln_2(tokens)))


def has_standard_blocks(tower: Any) -> bool:
    """Return whether `tower` is one of open_clip's own transformers, with the blocks of OpenAI's CLIP."""
    from open_clip.transformer import ResidualAttentionBlock

    blocks = getattr(getattr(tower, "transformer", None), "resblocks", ())
    return {type(block) for block in blocks} == {ResidualAttentionBlock}


def _skip_unused_tokens(visual: Any) -> nn.Module:
    if has_standard_blocks(visual) and visual.attn_pool is None and visual.pool_type == "tok":
        visual.transformer.resblocks[-1] = ClassTokenBlock(visual.transformer.resblocks[-1])
    return visual
