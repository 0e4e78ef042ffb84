"""TPT: Test-time Prompt Tuning (Shu et al. 2022)."""

import bench
from bench.methods.shared.prompt_tuning import tune_prompts


@bench.method(
    "tpt",
    needs=["text", "prompt"],
    state="episodic",
    paper="Shu et al. 2022",
    batch_size=8,
    defaults={"fine-grained": {"augmix": True}},
)
def tpt(
    model: bench.Model,
    stream: bench.Stream,
    *,
    views: bench.Count = 64,
    augmix: bool = False,
    fraction: bench.Fraction = 0.1,
    lr: bench.NonNegative = 5e-3,
    steps: bench.Count = 1,
) -> bench.Predictions:
    """Tune the prompt for each image by minimizing the entropy of the mean prediction over its confident views.

    Args:
        views: The number of views per image, including the image itself.
        augmix: Whether the views are transformed by AugMix.
        fraction: The share of the views, those with the lowest entropy, that enter the loss.
        lr: The learning rate of AdamW.
        steps: The number of steps per image.
    """
    return tune_prompts(model, stream, views=views, augmix=augmix, fraction=fraction, lr=lr, steps=steps)
