"""ETA's update: minimize the entropy of the predictions that are both reliable and unlike the recent ones."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.conditional import ConditionalOptimizer, compute_masked_mean
from bench.methods.shared.defaults import make_sgd_defaults
from bench.methods.shared.losses import entropy
from bench.methods.shared.norms import train_only_norms, use_batch_statistics
from bench.optimizers import OptimizerName

ETA_DEFAULTS = make_sgd_defaults("sgd") | {"cifar100": {"similarity": 0.1}, "imagenet": {"similarity": 0.05}}


class SelectiveEntropy:
    """The state and update of ETA, EATA and RDumb. The `eta` method describes the hyperparameters."""

    def __init__(
        self,
        model: bench.Model,
        class_count: int,
        optimizer: OptimizerName,
        lr: float,
        margin: float,
        similarity: float | None,
        compute_entropy: Callable[[Tensor], Tensor] = entropy,
    ) -> None:
        self._compute_entropy = compute_entropy
        use_batch_statistics(model)
        self.optimizer = ConditionalOptimizer(optimizer, train_only_norms(model.network), lr)
        self._model, self._max_entropy = model, margin * math.log(class_count)
        # A one-hot prediction has the cosine 1 / sqrt(class_count) to the uniform one. A lower limit would soon
        # reject every image.
        self._max_similarity = 0.4 * math.sqrt(10 / class_count) if similarity is None else similarity
        # The moving average of the selected predictions. It is zero until an image is selected.
        self._average = torch.zeros(class_count, device=model.mean.device)

    def step(self, images: Tensor, compute_penalty: Callable[[], Tensor | float] = float) -> Tensor:
        """Adapt on `images` with `compute_penalty()` added to the loss, and return the logits from before the step."""
        logits = self._model(images)
        entropies = self._compute_entropy(logits)
        with torch.no_grad():
            probabilities = logits.softmax(1)
            is_novel = F.cosine_similarity(probabilities, self._average[None]) < self._max_similarity
            mask = (entropies < self._max_entropy) & is_novel
            update_rate = torch.where(self._average.any(), 0.1, 1.0) * mask.any()
            self._average.lerp_(compute_masked_mean(probabilities, mask), update_rate)
            weights = (self._max_entropy - entropies).exp()
        self.optimizer.step(compute_masked_mean(weights * entropies, mask) + compute_penalty(), condition=mask.any())
        return logits

    def reset(self) -> None:
        """Restore the source parameters and the initial state."""
        self.optimizer.reset(condition=self._average.any())
        self._average.zero_()
