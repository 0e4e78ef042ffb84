"""Default learning rates that depend on the batch size and the network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from bench.api.parameters import Range

if TYPE_CHECKING:
    from torch import nn

FULL_LR_BATCH_SIZE = 32


@dataclass(frozen=True)
class DefaultContext:
    """The properties of a cell that a default may depend on.

    Attributes:
        scopes: The keys of a method's `defaults` that apply. A later scope takes precedence.
        batch_size: The number of images per update.
        network: The source network.
    """

    scopes: Sequence[str]
    batch_size: int
    network: nn.Module


@dataclass(frozen=True)
class DefaultRule:
    """An `Annotated` marker that maps a hyperparameter's declared default to a cell's. `--set` bypasses it."""

    apply: Callable[[float, DefaultContext], float]


def scale_lr(lr: float, context: DefaultContext) -> float:
    """Return `lr`, reduced in proportion to a batch size below 32, as in SAR's code (Niu et al. 2023).

    Segmentation is exempt: its rates are declared for small batches, in which every pixel contributes to the loss.
    """
    return lr if "segmentation" in context.scopes else lr * min(context.batch_size / FULL_LR_BATCH_SIZE, 1)


LearningRate = Annotated[float, Range(0), DefaultRule(scale_lr)]
