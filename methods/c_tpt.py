"""C-TPT: Calibrated Test-time Prompt Tuning (Yoon et al. 2024)."""

from torch import Tensor

import bench
from bench.methods.shared.defaults import IMAGENET_SHIFTS
from bench.methods.shared.prompt_tuning import tune_prompts

_SHIFT_DEFAULTS = {"augmix": True, "dispersion_weight": 20.0}


@bench.method(
    "c-tpt",
    needs=["text", "prompt"],
    state="episodic",
    paper="Yoon et al. 2024",
    batch_size=8,
    defaults={
        "fine-grained": {"augmix": True},
        **dict.fromkeys(IMAGENET_SHIFTS, _SHIFT_DEFAULTS),
    },
)
def c_tpt(
    model: bench.Model,
    stream: bench.Stream,
    *,
    views: bench.Count = 64,
    augmix: bool = False,
    fraction: bench.Fraction = 0.1,
    lr: bench.NonNegative = 5e-3,
    steps: bench.Count = 1,
    dispersion_weight: bench.NonNegative = 50.0,
) -> bench.Predictions:
    """Run TPT, and also spread the class features apart, which is meant to improve calibration.

    Args:
        views: The number of views per image, including the image itself.
        augmix: Whether the views are transformed by AugMix.
        fraction: The share of the views, those with the lowest entropy, that enter the loss.
        lr: The learning rate of AdamW.
        steps: The number of steps per image.
        dispersion_weight: The weight of the mean distance between the class features and their mean.
    """

    def penalize(class_features: Tensor) -> Tensor:
        return -dispersion_weight * (class_features - class_features.mean(0)).norm(dim=1).mean()

    return tune_prompts(
        model,
        stream,
        views=views,
        augmix=augmix,
        fraction=fraction,
        lr=lr,
        steps=steps,
        penalize=penalize,
    )
