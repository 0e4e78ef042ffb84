"""FOA: test-time adaptation by Forward-Optimization Adaptation (Niu et al. 2024)."""

import math
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

import bench
from bench.api.parameters import Range
from bench.methods.shared.losses import entropy
from bench.methods.shared.tokens import get_vit_layers, record_outputs, replace_tokens
from bench.models.vision_transformer import ViTLayers

REFERENCE_BATCH_SIZE = 64
FEATURE_UPDATE_RATE = 0.1


@bench.method(
    "foa",
    needs=["features", "class-token", "source-images"],
    paper="Niu et al. 2024",
    batch_size=64,
    min_batch_size=2,
    defaults={"imagenet-r": {"discrepancy_weight": 0.2}},
)
def foa(
    model: bench.Model,
    stream: bench.Stream,
    *,
    prompts: bench.Count = 3,
    population: Annotated[int, Range(6)] = 27,
    discrepancy_weight: bench.NonNegative = 0.4,
    shift: bench.NonNegative = 1.0,
    source_images: Annotated[int, Range(2)] = 50_000,
) -> bench.Predictions:
    """Search for prompt tokens with CMA-ES, and shift the features toward the source mean. No gradient is computed.

    Args:
        prompts: The number of prompt tokens.
        population: The number of candidates that CMA-ES samples per batch. The previous best one competes with them.
        discrepancy_weight: The weight of the distance between the batch's class-token statistics and the source's.
        shift: The fraction of the difference between the source's and the test stream's mean features that is added.
        source_images: The maximum number of source images from which the statistics are computed.
    """
    import cma  # imports Matplotlib

    vit = get_vit_layers(model.requires_grad_(False))
    source_std, source_mean, source_center = stream.once(lambda: _compute_statistics(model, vit, stream, source_images))
    best_prompt = _sample_initial_prompt(model, prompts, len(source_mean) // len(vit.blocks))
    test_center: Tensor | None = None
    # With a NaN seed, cma draws from NumPy's global generator, which has the cell's seed.
    options = {"popsize": population, "seed": math.nan, "verbose": -10}
    strategy = cma.CMAEvolutionStrategy(np.zeros(best_prompt.numel()), 1.0, options)

    def encode_with_prompt(images: Tensor, prompt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with replace_tokens(vit, lambda tokens: _insert_prompt(tokens, prompt, vit.prefix_count)):
            return _encode_images(model, vit, images)

    @bench.graphed
    def evaluate_prompt(images: Tensor, prompt: Tensor) -> tuple[Tensor, Tensor]:
        logits, features, class_tokens = encode_with_prompt(images, prompt)
        std, mean = torch.std_mean(class_tokens, 0)
        discrepancy = ((std - source_std).square() + (mean - source_mean).square()).sum()
        return entropy(logits).sum() + discrepancy_weight * len(images) / REFERENCE_BATCH_SIZE * discrepancy, features

    def classify_shifted(features: Tensor) -> Tensor:
        offset = 0 if test_center is None else shift * (source_center - test_center)
        return model.classify_features(features + offset)

    def predict(images: Tensor) -> Tensor:
        return model(images) if test_center is None else classify_shifted(encode_with_prompt(images, best_prompt)[1])

    stream.probe = predict
    for images in stream:
        if len(images) == 1:  # The last batch of a domain may have no standard deviation.
            yield predict(images)
            continue
        solutions = [*strategy.ask(), best_prompt.flatten().cpu().numpy().astype(float)]
        candidates = torch.from_numpy(np.stack(solutions)).float().to(images.device).view(-1, *best_prompt.shape)
        evaluations = [evaluate_prompt(images, candidate) for candidate in candidates]
        losses, features = (torch.stack(values) for values in zip(*evaluations, strict=True))
        strategy.tell(solutions, losses.tolist())
        best_index, batch_center = int(losses.argmin()), features.mean((0, 1))
        best_prompt, logits = candidates[best_index], classify_shifted(features[best_index])
        test_center = batch_center if test_center is None else test_center.lerp(batch_center, FEATURE_UPDATE_RATE)
        yield logits


def _encode_images(model: bench.Model, vit: ViTLayers, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, the features, and the concatenated class tokens of all blocks, each after the next norm."""
    # A view of the class token would keep each block's whole output in memory.
    with record_outputs(vit.blocks, lambda tokens: tokens[:, 0].to(torch.float32, copy=True)) as class_tokens:
        logits, features = model.logits_and_features(images)
    normalized_tokens = [norm(token[: len(images)]) for norm, token in zip(vit.norms[1:], class_tokens, strict=True)]
    return logits, features, torch.cat(normalized_tokens, 1)


def _compute_statistics(model: bench.Model, vit: ViTLayers, stream: bench.Stream, limit: int) -> list[Tensor]:
    """Return the class tokens' standard deviation and mean, and the features' mean, on `limit` source images."""
    encode_batch = bench.graphed(lambda images: _encode_images(model, vit, images))
    count, sums = 0, [torch.zeros(())] * 3
    for images in stream.source_images(limit):
        _, features, tokens = (values.cpu().double() for values in encode_batch(images))  # MPS has no float64
        sums = [total + values.sum(0) for total, values in zip(sums, (tokens.square(), tokens, features), strict=True)]
        count += len(images)
    mean_square, mean, center = (total / count for total in sums)
    std = ((mean_square - mean.square()).clamp(min=0) * count / max(count - 1, 1)).sqrt()
    return [values.float().to(model.mean.device) for values in (std, mean, center)]


def _sample_initial_prompt(model: bench.Model, token_count: int, width: int) -> Tensor:
    """Sample tokens with the Xavier bound of the patch embedding, as in Visual Prompt Tuning (Jia et al. 2022)."""
    patch_sizes = [layer.weight[0].numel() for layer in model.network.modules() if isinstance(layer, nn.Conv2d)]
    bound = math.sqrt(6 / (max(patch_sizes, default=0) + width))
    return torch.empty(token_count, width).uniform_(-bound, bound).to(model.mean.device)


def _insert_prompt(tokens: Tensor, prompt: Tensor, index: int) -> Tensor:
    return torch.cat([tokens[:, :index], prompt.to(tokens.dtype).expand(len(tokens), -1, -1), tokens[:, index:]], 1)
