"""The text side of a CLIP model, which a method reads as `model.text`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.hashing.code import hash_code
from bench.models.clip.causal_text import PackedTokens, count_shared_tokens, encode_packed_tokens, is_causal_tower
from bench.models.clip.feature_cache import get_or_compute_features
from bench.models.clip.templates import PLACEHOLDER
from bench.models.weights import hash_weights
from bench.utils.console import track_progress
from bench.utils.errors import BenchError
from bench.utils.files import hash_json

PROMPTS_PER_PASS = 256

type Prompts = PackedTokens | Tensor
"""Tokenized prompts: packed for a causal tower, and otherwise one padded row per prompt."""


@dataclass(frozen=True)
class _SourceText:
    """What all copies of a `TextTower` share: the tokenizer, and the source weights with their hash."""

    tokenize: Callable[[list[str]], Tensor]
    clip: nn.Module
    tower_hash: str

    def __deepcopy__(self, _memo: dict[int, Any]) -> Self:
        return self


class TextTower(nn.Module):
    """A text tower with the names of a dataset's classes. It always computes in fp32.

    Args:
        clip: An open_clip model without its image tower.
        tokenize: Its tokenizer.
        class_names: The name of each class.
        templates: The prompt templates, in which `{}` stands for the class name.
        config: A JSON value with everything besides the weights and the tokens that determines the features.

    Attributes:
        logit_scale: The factor from cosine similarities to logits.
        class_features: The unit features of the classes under `templates`, with one row per class.
    """

    class_features: Tensor

    def __init__(
        self,
        clip: Any,
        tokenize: Callable[[list[str]], Tensor],
        class_names: Sequence[str],
        templates: Sequence[str],
        config: Any,
    ) -> None:
        super().__init__()
        self.clip, self.class_names, self.templates = clip, tuple(class_names), tuple(templates)
        self.logit_scale: float = clip.logit_scale.exp().item()
        self._source = _SourceText(
            tokenize, clip, hash_json([hash_weights(clip), hash_code(_encode_unit_features), config])
        )
        self.register_buffer("class_features", torch.zeros(len(class_names), clip.embed_dim))

    def check_prompt_lengths(self) -> None:
        """Raise `BenchError` if the tokenizer would truncate the longest prompt of a template."""
        for template in self.templates:
            prompt = max(self.fill_template(template), key=len)
            if torch.equal(*self._source.tokenize([f"{prompt} a", f"{prompt} b"])):
                raise BenchError(
                    f"The prompt '{prompt[:80]}' exceeds the tokenizer's context length, so its end would be ignored. "
                    "Shorten the template or the class name."
                )

    def fill_template(self, template: str) -> list[str]:
        """Return one prompt per class: `template` with the class name in place of `{}`."""
        return [template.replace(PLACEHOLDER, name) for name in self.class_names]

    def tokenize(self, texts: Sequence[str]) -> Prompts:
        """Return the input of `forward` for `texts`."""
        return _prepare_tokens(self.clip, self._source.tokenize(list(texts)))

    def forward(self, prompts: Prompts, context: Tensor | None = None) -> Tensor:
        """Return the unnormalized feature of each prompt, under the current weights.

        Args:
            prompts: A result of `tokenize`.
            context: Embeddings that replace those of `embed_context`, for prompts that all start with those tokens.
        """
        if context is None:
            return _encode_prompts(self.clip, prompts)
        start = self._count_tokens("")

        def replace_context(_layer: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
            rows = context.expand(len(embeddings), -1, -1)
            return torch.cat([embeddings[:, :start], rows, embeddings[:, start + len(context) :]], 1)

        with _get_tower(self.clip).token_embedding.register_forward_hook(replace_context):
            return _encode_prompts(self.clip, prompts)

    @property
    def has_tunable_context(self) -> bool:
        """Whether there is one template, and `embed_context` can return the tokens before its class name."""
        has_embedding = hasattr(_get_tower(self.clip), "token_embedding")
        return has_embedding and len(self.templates) == 1 and len(self._get_context_tokens()) > 0

    def embed_context(self) -> Tensor:
        """Return the embeddings of the template's tokens before the class name. Requires the need `prompt`."""
        return _get_tower(self.clip).token_embedding(self._get_context_tokens().to(self.class_features.device)).detach()

    def _get_context_tokens(self) -> Tensor:
        template = self.templates[0]
        tokens = self._source.tokenize([template.partition(PLACEHOLDER)[0], *self.fill_template(template)])
        return tokens[0, self._count_tokens("") : count_shared_tokens(tokens)]

    def _count_tokens(self, text: str) -> int:
        """Return the number of tokens of `text`, with the start-of-text token if the tokenizer adds one."""
        return count_shared_tokens(self._source.tokenize([text, f"{text} a"]))

    def encode_classes(self, templates: Sequence[str]) -> Tensor:
        """Return the source tower's unit class features: the normalized mean of the unit features of `templates`.

        The features of each template are computed once, and then read from the disk cache.
        """
        source, device = self._source, _get_device(self._source.clip)
        features = []
        with track_progress("Encoding the prompts", len(templates)) as advance:
            for template in templates:
                tokens = source.tokenize(self.fill_template(template))
                compute = partial(_encode_unit_features, source.clip, tokens)
                features.append(get_or_compute_features([source.tower_hash, tokens.tolist()], device, compute).features)
                advance(1)
        return F.normalize(torch.stack(features).mean(0)).to(self.class_features.device)


def _get_tower(clip: Any) -> Any:
    return getattr(clip, "text", clip)


def _get_device(clip: Any) -> torch.device:
    return clip.logit_scale.device


def _prepare_tokens(clip: Any, tokens: Tensor) -> Prompts:
    device = _get_device(clip)
    return PackedTokens.from_tokens(tokens, device) if is_causal_tower(_get_tower(clip)) else tokens.to(device)


def _encode_prompts(clip: Any, prompts: Prompts) -> Tensor:
    if isinstance(prompts, PackedTokens):
        return encode_packed_tokens(_get_tower(clip), prompts)
    return clip.encode_text(prompts)


@torch.no_grad()
def _encode_unit_features(clip: Any, tokens: Tensor) -> Tensor:
    with torch.autocast(_get_device(clip).type, enabled=False):
        features = [_encode_prompts(clip, _prepare_tokens(clip, rows)) for rows in tokens.split(PROMPTS_PER_PASS)]
    return F.normalize(torch.cat(features))
