"""The values that a method yields."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Prediction:
    """The output for one batch, for a method whose labels are not the argmax of its logits, or that records notes.

    In segmentation, `logits` and `labels` have the further dimensions (height, width).

    Attributes:
        logits: A tensor of shape (images, classes). Its softmax is the input of the calibration metrics.
        labels: The predicted class indices, of shape (images,). The default is the argmax of `logits`.
        notes: Values that are stored as the columns `note_<name>`. Each is a tensor of shape (images,), or one number
            for the whole batch, which is stored on each of its rows.
    """

    logits: Tensor
    labels: Tensor | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def chosen(self) -> Tensor:
        """The class indices that are scored."""
        return self.logits.argmax(1) if self.labels is None else self.labels


Predictions = Iterator[Tensor | Prediction]
