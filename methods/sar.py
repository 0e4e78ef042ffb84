"""SAR: Sharpness-Aware and Reliable entropy minimization (Niu et al. 2023)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import bench
from bench.methods.shared.conditional import ConditionalOptimizer, compute_masked_mean, is_known_false
from bench.methods.shared.defaults import BATCH_SIZE_DEFAULTS, SarLearningRate
from bench.methods.shared.losses import entropy
from bench.methods.shared.norms import train_lower_norms, use_batch_statistics
from bench.utils.torch_internals import foreach_add, foreach_mul, foreach_norm

SAR_DEFAULTS = BATCH_SIZE_DEFAULTS | {"large": BATCH_SIZE_DEFAULTS["large"] | {"lr": 2.5e-4}}


@bench.method("sar", needs=["norm"], paper="Niu et al. 2023", batch_size=200, defaults=SAR_DEFAULTS)
def sar(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: SarLearningRate = 1e-3,
    margin: bench.Fraction = 0.4,
    radius: bench.NonNegative = 0.05,
    reset_below: bench.NonNegative = 0.2,
) -> bench.Predictions:
    """Minimize the entropy of reliable predictions with sharpness-aware steps, and reset after a collapse.

    Args:
        lr: The learning rate of SGD on the lower normalization layers.
        margin: The entropy below which an image is selected, as a fraction of log(classes).
        radius: The norm of the weight perturbation at which the gradient is evaluated.
        reset_below: The moving average of the loss below which the model is reset to the source weights.
    """
    yield from map(make_sar_step(model, stream.classes, lr, margin, radius, reset_below, entropy), stream)


def make_sar_step(
    model: bench.Model,
    class_count: int,
    lr: float,
    margin: float,
    radius: float,
    reset_below: float,
    compute_entropy: Callable[[Tensor], Tensor],
) -> Callable[[Tensor], Tensor]:
    """Return a function that adapts `model` on a batch and returns its logits. `sar` describes the hyperparameters."""
    use_batch_statistics(model)
    parameters = train_lower_norms(model.network)
    optimizer, max_entropy = ConditionalOptimizer("sgd", parameters, lr), margin * math.log(class_count)
    average_loss = torch.full((), math.nan, device=model.mean.device)

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        logits = model(images)
        entropies = compute_entropy(logits)
        mask = entropies < max_entropy
        if is_known_false(mask.any()):
            return logits
        gradients = torch.autograd.grad(compute_masked_mean(entropies, mask), parameters, materialize_grads=True)
        gradient_norm = torch.stack([*foreach_norm(gradients)]).norm()
        # Perturb a copy of the weights, so that the step starts from exactly the original values.
        perturbed = foreach_add(parameters, foreach_mul(gradients, radius / (gradient_norm + 1e-12)))
        perturbed_logits = _call_with_parameters(model, dict(zip(parameters, perturbed, strict=True)), images)
        entropies = compute_entropy(perturbed_logits)
        mask = mask & (entropies < max_entropy)
        loss = compute_masked_mean(entropies, mask)
        optimizer.step(loss, condition=mask.any())
        with torch.no_grad():
            updated_average = average_loss.lerp(loss, 0.1).where(~average_loss.isnan(), loss)
            average_loss.copy_(updated_average.where(mask.any(), average_loss))
            has_collapsed = average_loss < reset_below
            optimizer.reset(condition=has_collapsed)
            average_loss.masked_fill_(has_collapsed, math.nan)
        return logits

    return step


def _call_with_parameters(model: bench.Model, replacements: dict[Tensor, Tensor], images: Tensor) -> Tensor:
    weights = {name: replacements[weight] for name, weight in model.named_parameters() if weight in replacements}
    return torch.func.functional_call(model, weights, images)
