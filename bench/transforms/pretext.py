"""Self-supervised pretext tasks: transform an image, and let a head of the network classify the transform."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.transforms.augment import rotate_quarter_turns
from bench.transforms.pixel_ops import ImageOperation

CLASSES_PER_TASK = 4  # The number of classes of each task.


def crop_corner(images: Tensor, corners: Tensor) -> Tensor:
    """Crop 3/4 of the height and width at `corners` (0 to 3, in row-major order), and resize to the input size."""
    size, corners = images.shape[2:], corners.view(-1, 1, 1, 1)
    height, width = (max(1, 3 * length // 4) for length in size)
    rows = torch.where(corners < 2, images[:, :, :height], images[:, :, -height:])
    return F.interpolate(torch.where(corners % 2 == 0, rows[..., :width], rows[..., -width:]), size, mode="bilinear")


_TASK_TRANSFORMS: dict[str, ImageOperation] = {"rotation": rotate_quarter_turns, "crop": crop_corner}


@dataclass(frozen=True)
class Pretext:
    """One or more pretext tasks. A label has one base-4 digit per task, and the head has four logits per task."""

    tasks: tuple[str, ...]

    @property
    def label_count(self) -> int:
        """The number of distinct labels."""
        return CLASSES_PER_TASK ** len(self.tasks)

    def transform_images(self, images: Tensor, labels: Tensor) -> Tensor:
        """Apply to each image the transforms that its label encodes."""
        for task, task_labels in zip(self.tasks, self._split_labels(labels), strict=True):
            images = _TASK_TRANSFORMS[task](images, task_labels)
        return images

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the sum of the tasks' cross-entropies."""
        first_loss, *other_losses = (F.cross_entropy(*pair) for pair in self._split_by_task(logits, labels))
        return sum(other_losses, first_loss)

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return a mask of the images whose `logits` are correct for every task."""
        pairs = self._split_by_task(logits, labels)
        return torch.stack([task_logits.argmax(1) == task_labels for task_logits, task_labels in pairs]).all(0)

    def _split_labels(self, labels: Tensor) -> list[Tensor]:
        if len(self.tasks) == 1:
            return [labels]
        return [labels // CLASSES_PER_TASK**index % CLASSES_PER_TASK for index in range(len(self.tasks))]

    def _split_by_task(self, logits: Tensor, labels: Tensor) -> list[tuple[Tensor, Tensor]]:
        return list(zip(logits.chunk(len(self.tasks), 1), self._split_labels(labels), strict=True))


ROTATION = Pretext(("rotation",))
