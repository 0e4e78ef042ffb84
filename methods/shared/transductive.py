"""The loss and the per-batch training that WATT and CLIPArTT share."""

import torch
from torch import Tensor

import bench
from bench.methods.shared.conditional import ConditionalOptimizer
from bench.methods.shared.losses import soft_cross_entropy
from bench.methods.shared.norms import train_only_norms, use_batch_statistics

TARGET_TEMPERATURE = 0.02


class TransductiveTrainer:
    """Adam at the rate `lr` on the normalization layers of the image tower of `model`.

    Attributes:
        parameters: The trained parameters.
    """

    def __init__(self, model: bench.Model, lr: float) -> None:
        use_batch_statistics(model)
        self.parameters, self._logit_scale = train_only_norms(model.network), model.text.logit_scale
        self._optimizer = ConditionalOptimizer("adam", self.parameters, lr)
        self._always = torch.ones((), dtype=torch.bool, device=self.parameters[0].device)

    def step(self, features: Tensor, text_features: Tensor) -> None:
        """Take one step toward matching each image with the texts of the images that are similar to it.

        Args:
            features: The unit image features, with gradients. They also flow through the targets.
            text_features: One unit text feature per image.
        """
        targets = ((features @ features.T + text_features @ text_features.T) / TARGET_TEMPERATURE).softmax(1)
        loss = soft_cross_entropy(targets.T, self._logit_scale * features @ text_features.T).mean()
        # If all texts are equal, the loss is constant. Adam would scale the rounding errors of its gradient up.
        self._optimizer.step(loss * (text_features != text_features[0]).any(), condition=self._always)

    def reset(self) -> None:
        """Restore the source parameters and clear Adam's state."""
        self._optimizer.reset(condition=self._always)
