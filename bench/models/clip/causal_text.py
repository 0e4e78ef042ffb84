"""Run a causal text transformer on only the tokens that affect its output.

No token attends to a later one. The padding after a prompt's last token is therefore irrelevant, and a prefix that
all prompts share has the same activations in each. The prefix is computed once, and the other tokens without padding.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models.clip.image_tower import finish_block, has_standard_blocks


def is_causal_tower(tower: Any) -> bool:
    """Return whether `encode_packed_tokens` supports `tower`, which must pool at the end-of-text token."""
    if not has_standard_blocks(tower) or tower.attn_mask is None or getattr(tower, "cls_emb", None) is not None:
        return False
    return getattr(tower, "text_pool_type", getattr(tower, "pool_type", None)) == "argmax"


def count_shared_tokens(tokens: Tensor) -> int:
    """Return the number of leading columns in which all rows of `tokens` are equal."""
    return int((tokens == tokens[0]).all(0).cumprod(0).sum())


@dataclass(frozen=True)
class PackedTokens:
    """One sequence of tokens: the shared prefix, and then the rest of each prompt, in order of length.

    Attributes:
        ids: The vocabulary index of each token.
        positions: The position of each token in its prompt.
        last_indices: The index of each prompt's end-of-text token, in the original order of the prompts.
        prefix_length: The number of shared tokens.
        masks: For each group of prompts of one length, which tokens of the prompt each token after the prefix sees.
        group_sizes: The number of tokens of each group.
    """

    ids: Tensor
    positions: Tensor
    last_indices: Tensor
    prefix_length: int
    masks: list[Tensor]
    group_sizes: list[int]

    @classmethod
    def from_tokens(cls, tokens: Tensor, device: torch.device) -> Self:
        """Pack `tokens`, a CPU tensor with one padded prompt per row whose largest value is the end-of-text token."""
        lengths, order = (tokens.argmax(1) + 1).sort(stable=True)
        prefix_length, columns = min(count_shared_tokens(tokens), int(lengths[0]) - 1), torch.arange(tokens.shape[1])
        is_kept = (columns >= prefix_length) & (columns < lengths[:, None])
        is_kept[0, :prefix_length] = True
        last_indices = (is_kept.sum(1).cumsum(0) - 1)[order.argsort()]
        tensors = tokens[order][is_kept], columns.expand_as(tokens)[is_kept], last_indices
        groups = torch.stack(lengths.unique_consecutive(return_counts=True), 1).tolist()
        causal_mask = (columns <= columns[:, None]).to(device)
        masks = [causal_mask[prefix_length:length, :length] for length, _ in groups]
        group_sizes = [(length - prefix_length) * count for length, count in groups]
        ids, positions, last_indices = (tensor.to(device) for tensor in tensors)
        return cls(ids, positions, last_indices, prefix_length, masks, group_sizes)


def encode_packed_tokens(tower: Any, packed: PackedTokens) -> Tensor:
    """Return what open_clip's `encode_text` returns for the prompts of `packed`, up to rounding."""
    tokens = tower.token_embedding(packed.ids[None])[0] + tower.positional_embedding[packed.positions]
    for block in (blocks := tower.transformer.resblocks):
        attended_tokens = _attend_causally(block.attn, block.ln_1(tokens), packed)
        if block is blocks[-1]:
            tokens, attended_tokens = tokens[packed.last_indices], attended_tokens[packed.last_indices]
        tokens = finish_block(block, tokens, block.attn.out_proj(attended_tokens))
    features, projection = tower.ln_final(tokens), tower.text_projection
    if projection is None:
        return features
    return projection(features) if isinstance(projection, nn.Linear) else features @ projection


def _attend_causally(attention: Any, tokens: Tensor, packed: PackedTokens) -> Tensor:
    """Return the output of `attention` before its last linear layer."""
    projections = F.linear(tokens, attention.in_proj_weight, attention.in_proj_bias)
    prefix, *groups = projections.unflatten(1, (3, attention.num_heads, -1)).split(
        [packed.prefix_length, *packed.group_sizes]
    )
    prefix_queries, *prefix_memory = prefix[None].permute(2, 0, 3, 1, 4)  # Each is (prompts, heads, tokens, channels).
    outputs = [F.scaled_dot_product_attention(prefix_queries, prefix_memory[0], prefix_memory[1], is_causal=True)]
    for group, mask in zip(groups, packed.masks, strict=True):
        queries, *memory = group.unflatten(0, (-1, len(mask))).permute(2, 0, 3, 1, 4)
        keys, values = (
            torch.cat([shared.expand(len(queries), -1, -1, -1), own], 2)
            for shared, own in zip(prefix_memory, memory, strict=True)
        )
        outputs.append(F.scaled_dot_product_attention(queries, keys, values, mask))
    return torch.cat([output.transpose(1, 2).flatten(2).flatten(0, 1) for output in outputs])
