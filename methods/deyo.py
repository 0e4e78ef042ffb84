"""DeYO: Destroy Your Object (Lee et al. 2024)."""

import math

import torch
from torch import Tensor

import bench
from bench.methods.shared.conditional import ConditionalOptimizer, compute_masked_mean, is_known_false
from bench.methods.shared.defaults import SarLearningRate, make_sgd_defaults
from bench.methods.shared.losses import entropy
from bench.methods.shared.moments import compute_masked_logits
from bench.methods.shared.norms import train_lower_norms, use_batch_statistics
from bench.optimizers import OptimizerName
from bench.transforms.augment import resize_images


@bench.method("deyo", needs=["norm"], paper="Lee et al. 2024", batch_size=200, defaults=make_sgd_defaults("sgd"))
def deyo(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: SarLearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    margin: bench.Fraction = 0.5,
    weight_margin: bench.Fraction = 0.4,
    least_drop: bench.Fraction = 0.2,
    tiles: bench.Count = 4,
) -> bench.Predictions:
    """Minimize the entropy of confident predictions that depend on shape, as measured by shuffling image tiles.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the lower normalization layers' scale and shift.
        margin: The entropy below which an image is selected, as a fraction of log(classes).
        weight_margin: The entropy at which an image's entropy-based loss weight is 1, in the same unit.
        least_drop: The drop in the predicted class's probability after shuffling that a selected image must exceed.
        tiles: The number of tiles along each axis.
    """
    use_batch_statistics(model)
    norm_optimizer = ConditionalOptimizer(optimizer, train_lower_norms(model.network), lr)
    max_entropy = math.log(stream.classes)

    @bench.graphed
    def step(images: Tensor, draws: Tensor) -> Tensor:
        logits = model(images)
        entropies = entropy(logits)
        mask = entropies < margin * max_entropy
        if is_known_false(mask.any()):
            return logits
        with torch.no_grad():
            confidence, labels = logits.softmax(1).max(1)
            shuffled_probabilities = compute_masked_logits(model, shuffle_tiles(images, draws), mask).softmax(1)
            confidence_drop = confidence - shuffled_probabilities.gather(1, labels[:, None])[:, 0]
            mask &= confidence_drop > least_drop
            weights = (weight_margin * max_entropy - entropies).exp() + confidence_drop.exp()
        norm_optimizer.step(compute_masked_mean(weights * entropies, mask), condition=mask.any())
        return logits

    for images in stream:
        yield step(images, stream.draws(tiles, tiles))


def shuffle_tiles(images: Tensor, draws: Tensor) -> Tensor:
    """Split each image into n × n tiles, and reorder them with `draws`, of the shape (images, n, n), as sort keys."""
    count, channels, height, width = images.shape
    grid_size = draws.shape[1]
    tile_height, tile_width = max(height // grid_size, 1), max(width // grid_size, 1)
    resized = resize_images(images, [grid_size * tile_height, grid_size * tile_width])
    grid = resized.reshape(count, channels, grid_size, tile_height, grid_size, tile_width)
    order = draws.flatten(1).argsort(1)
    tiles = grid[torch.arange(count, device=images.device)[:, None], :, order // grid_size, :, order % grid_size]
    shuffled = tiles.unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 4, 2, 5).reshape(resized.shape)
    return resize_images(shuffled, [height, width])
