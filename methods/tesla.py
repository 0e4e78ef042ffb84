"""TeSLA: Test-time Self-Learning with automatic Adversarial augmentation (Tomar et al. 2023)."""

from typing import Annotated, Any

import bench
from bench.api.parameters import Range
from bench.methods.shared.schedules import Schedule
from bench.methods.shared.tesla_segmentation import TeslaSegmentationTrainer
from bench.methods.shared.tesla_trainer import Objective, Score, StrongAugmentation, TeslaTrainer
from bench.methods.shared.views import WeakView
from bench.optimizers import OptimizerName

COMMON_DEFAULTS: dict[str, dict[str, Any]] = {
    "mnist-demo": {"batch_size": 50},
    "large": {"optimizer": "sgd", "momentum": 0.9},
    "visda": {"weak": "crop", "neighbours": 10, "queue": 256, "operations": 4},
    "kather": {"weak": "shift", "neighbours": 8, "queue": 32, "batch_size": 32},
    "multi-pass": {"warmup": 2, "momentum": 0.999},
    "large multi-pass": {"momentum": 0.996},
    "cifar10 multi-pass": {"neighbours": 4, "queue": 256},
    "imagenet multi-pass": {"queue": 2},
    "visda multi-pass": {"warmup": 0, "operations": 3},
    "kather multi-pass": {"momentum": 0.96, "queue": 256, "schedule": "poly"},
}
SEGMENTATION_DEFAULTS: dict[str, dict[str, Any]] = {
    "segmentation": {"score": "teacher-running", "lr": 2e-4, "momentum": 0.996, "operations": 3, "policy_lr": 0.01},
    "visda-s": {"lr": 1e-3, "views": 2},
    "mri one-pass": {"volume_steps": 8, "views": 0},
    "segmentation multi-pass": {"warmup": 1, "momentum": 0.996},
    "visda-s multi-pass": {"momentum": 0.999},
}


@bench.method(
    "tesla",
    tasks=["classification", "segmentation"],
    needs=["features", "norm"],
    paper="Tomar et al. 2023",
    batch_size=128,
    defaults=COMMON_DEFAULTS | SEGMENTATION_DEFAULTS,
)
def tesla(
    model: bench.Model,
    stream: bench.Stream,
    *,
    score: Score = "teacher",
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    schedule: Schedule = "constant",
    momentum: bench.Fraction = 0.99,
    views: bench.Whole = 4,
    weak: WeakView = "resized-crop",
    queue: bench.Whole = 0,
    neighbours: bench.Count = 1,
    objective: Objective = "flipped+marginal",
    kl_weight: bench.NonNegative = 1.0,
    augmentation: StrongAugmentation = "learned",
    operations: Annotated[int, Range(1, 14)] = 2,
    policy_lr: bench.NonNegative = 0.1,
    severity_weight: bench.NonNegative = 1.0,
    unbiased_policy: bool = False,
    learn_rotation: bool = False,
    warmup: bench.Whole = 0,
    volume_steps: bench.Whole = 0,
) -> bench.Predictions:
    """Train a student on its EMA teacher's pseudo-labels, for both original and adversarially augmented images.

    Args:
        score: The prediction that is scored: the teacher's with batch statistics ("teacher") or with running
            statistics ("teacher-running"), or the "pseudo-label".
        lr: The student's learning rate.
        optimizer: The optimizer of the student's encoder.
        schedule: The decay of the learning rate.
        momentum: The teacher's EMA momentum.
        views: The number of weak views, besides the image itself, that a pseudo-label averages.
        weak: The augmentation that makes the weak views.
        queue: The number of features stored per class to refine pseudo-labels. 0 disables the refinement.
        neighbours: The number of stored features whose mean probabilities give a refined pseudo-label.
        objective: The self-training loss: the flipped cross-entropy with or without the marginal entropy term, or the
            ordinary cross-entropy.
        kl_weight: The weight of the KL divergence on the strongly augmented images. 0 disables them.
        augmentation: The strong augmentation: the learned policy, or one of torchvision's.
        operations: The number of operations in a sub-policy, out of 14 (11 in segmentation).
        policy_lr: The learning rate of Adam on the policy.
        severity_weight: The weight of the penalty on an augmentation's change to the teacher's activations.
        unbiased_policy: Whether the policy update samples from the policy and applies `severity_weight` to the
            magnitudes too. The released code does neither.
        learn_rotation: Whether the rotation angle is learned. The released code fixes it at ±30 degrees.
        warmup: The number of initial passes that only update the BatchNorm statistics, under the multi-pass protocol.
        volume_steps: In segmentation, the number of steps per batch, each on 8 random slices. 0 means one step on the
            whole batch.
    """
    return (TeslaSegmentationTrainer if stream.task == "segmentation" else TeslaTrainer)(**locals()).run()


@bench.method(
    "tesla-s",
    needs=["features", "norm", "source-statistics"],
    paper="Tomar et al. 2023",
    batch_size=128,
    defaults=COMMON_DEFAULTS,
)
def tesla_s(
    model: bench.Model,
    stream: bench.Stream,
    *,
    alignment_weight: bench.NonNegative = 0.05,
    score: Score = "teacher",
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    schedule: Schedule = "constant",
    momentum: bench.Fraction = 0.99,
    weak: WeakView = "resized-crop",
    queue: bench.Whole = 0,
    neighbours: bench.Count = 1,
    operations: Annotated[int, Range(1, 14)] = 2,
    warmup: bench.Whole = 0,
) -> bench.Predictions:
    """Run TeSLA with a loss that aligns the features' mean and covariance with the source's.

    The other hyperparameters are those of `tesla`. The ones that only `tesla` accepts keep their defaults.

    Args:
        alignment_weight: The weight of the symmetric KL divergence between the source and test features.
    """
    return TeslaTrainer(**{**(tesla.__kwdefaults__ or {}), **locals()}).run()
