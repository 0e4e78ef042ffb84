"""Defaults that several methods share, mostly from Döbler et al.'s benchmark and from SAR's code.

On small images these methods use Adam with a learning rate of 1e-3 and a batch size of 200.
"""

from typing import Annotated, Any

from bench.api.learning_rates import DefaultContext, DefaultRule, scale_lr
from bench.api.parameters import Range
from bench.methods.shared.norms import is_transformer
from bench.optimizers import OptimizerName

IMAGENET_SHIFTS = ("imagenet-a", "imagenet-r", "imagenet-v2", "imagenet-sketch")
TRANSFORMER_LR_PER_IMAGE = 1e-3 / 64
BATCH_SIZE_DEFAULTS: dict[str, dict[str, Any]] = {"large": {"batch_size": 64}, "mnist-demo": {"batch_size": 50}}


def make_sgd_defaults(optimizer: OptimizerName, lr: float = 2.5e-4, **demo_defaults: Any) -> dict[str, dict[str, Any]]:
    """Return `BATCH_SIZE_DEFAULTS` plus `optimizer` at `lr` for large images and `demo_defaults` for `mnist-demo`."""
    additions: dict[str, Any] = {"large": {"optimizer": optimizer, "lr": lr}, "mnist-demo": demo_defaults}
    return {kind: values | additions[kind] for kind, values in BATCH_SIZE_DEFAULTS.items()}


def compute_tent_lr(lr: float, context: DefaultContext) -> float:
    """Return the rate of TENT and EATA in SAR's code, which has a separate rule for a transformer on large images."""
    if "large" in context.scopes and is_transformer(context.network):
        return TRANSFORMER_LR_PER_IMAGE * context.batch_size
    return scale_lr(lr, context)


def compute_sar_lr(lr: float, context: DefaultContext) -> float:
    """Return TENT's rate, doubled at batch size 1, as in the code of SAR and of DeYO."""
    return compute_tent_lr(lr, context) * (2 if context.batch_size == 1 else 1)


TentLearningRate = Annotated[float, Range(0), DefaultRule(compute_tent_lr)]
SarLearningRate = Annotated[float, Range(0), DefaultRule(compute_sar_lr)]
