"""TTAC: Test-Time Anchored Clustering (Su et al. 2022)."""

import math
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

import bench
from bench.methods.shared.feature_moments import GaussianAlignment, compute_feature_moments, encode_source_images
from bench.methods.shared.modes import Statistics, start_training, train_only_encoder
from bench.methods.shared.schedules import clamp_warmup, is_adapting
from bench.optimizers import make_optimizer

CONFIDENCE_THRESHOLD = 0.9
EXCLUSION_PASSES = 5  # How long an image whose confidence dropped is assigned to no class.
CLASS_LOSS_DELAY_PASSES = 7  # Under the multi-pass protocol with `late_classes`.
IMAGES_PER_REPLAY_PASS = 256  # Each time this many images are stored, a batch triggers one more replay pass.
MIN_CLASS_SIZE_WITHOUT_STORE = 16


# The authors' rates for CIFAR suit their ResNet-50 and collapse a ResNet-20, so only the paper's preset uses them.
@bench.method(
    "ttac",
    needs=["features", "source-images"],
    paper="Su et al. 2022",
    batch_size=256,
    defaults={
        "mnist-demo": {"lr": 1e-3, "lr_without_store": 1e-3, "store": 512},
        "cifar100": {"lr": 1e-5, "lr_without_store": 1e-5, "weight": 0.5, "class_memory": 64, "late_classes": True},
        "large": {"lr_without_store": 1e-3, "passes": 2, "class_memory": 64, "batch_size": 128},
        "imagenet": {"diagonal": True, "least": 65, "slack": 0.01, "crop_source": False},
    },
)
def ttac(
    model: bench.Model,
    stream: bench.Stream,
    *,
    store: bench.Whole = 4096,
    passes: bench.Count = 4,
    lr: bench.LearningRate = 1e-4,
    lr_without_store: bench.LearningRate = 1e-4,
    weight: bench.NonNegative = 0.05,
    class_memory: bench.Count = 128,
    least: bench.Whole = 0,
    late_classes: bool = False,
    slack: bench.Fraction = 0.001,
    diagonal: bool = False,
    source_images: bench.Count = 50_000,
    crop_source: bool = True,
    statistics: Statistics = "running",
) -> bench.Predictions:
    """Align Gaussian estimates of the test features with the source's, both globally and per class.

    Args:
        store: The number of recent images stored for replay under the one-pass protocol. 0 disables replay.
        passes: The maximum number of replay passes over the stored images per batch.
        lr: The learning rate of SGD on the encoder.
        lr_without_store: The learning rate under the one-pass protocol when `store` is 0.
        weight: The factor on the loss.
        class_memory: The approximate number of recent images that each class's running moments cover.
        least: The number of images that a class needs before it contributes to the loss.
        late_classes: Whether to delay the per-class loss until the store is full, or for 7 passes under the
            multi-pass protocol.
        slack: The drop in confidence at which an image is excluded from its class for 5 passes.
        diagonal: Whether the class covariances are diagonal.
        source_images: The maximum number of source images from which the source moments are computed.
        crop_source: Whether to apply a random resized crop to the source images.
        statistics: The BatchNorm statistics used for predictions.
    """
    revisits_images = bool(store or stream.epochs)
    min_class_size = least if revisits_images else max(least, MIN_CLASS_SIZE_WITHOUT_STORE)
    labels, source_features = encode_source_images(model, stream, source_images, crop=crop_source)
    alignment = _AnchoredAlignment(labels, source_features, stream.classes, class_memory, min_class_size, diagonal)
    del source_features
    stream.probe = predict = start_training(model, statistics)
    parameters, lr = train_only_encoder(model), lr if revisits_images else lr_without_store
    optimizer = make_optimizer("sgd", parameters, lr)
    # The loss is unbounded, and a step whose norm exceeds that of the source weights leads to NaN.
    max_gradient_norm = get_total_norm(parameters).item() / lr if lr else math.inf
    history = _PredictionHistory(stream.size if stream.epochs else store, stream.classes, slack, model.mean.device)

    def update_encoder(images: Tensor, slots: Tensor | None, use_class_loss: bool) -> Tensor:
        logits, features = model.logits_and_features(images)
        masks = _mask_classes(logits.softmax(1)) if slots is None else history.update(slots, predict(images).softmax(1))
        optimizer.zero_grad()
        (weight * alignment.compute_loss(features, masks, use_class_loss)).backward()
        clip_grad_norm_(parameters, max_gradient_norm)
        optimizer.step()
        return logits

    def run_multi_pass() -> bench.Predictions:
        epoch, delay = 0, clamp_warmup(stream, CLASS_LOSS_DELAY_PASSES) if late_classes else 0
        for images in stream:
            if stream.epoch != epoch:
                epoch = stream.epoch
                history.start_pass()
            yield update_encoder(images, stream.ids, epoch >= delay) if is_adapting(stream) else predict(images)

    def run_one_pass() -> bench.Predictions:
        buffer = _ReplayBuffer(store)
        for images in stream:
            if not store:
                update_encoder(images, None, use_class_loss=True)
            else:
                history.clear_slots(buffer.add(images))
                allows_class_loss = not late_classes or len(buffer) == store
                for pass_index in range(min(passes, len(buffer) // IMAGES_PER_REPLAY_PASS + 1)):
                    history.start_pass()
                    for replay_images, slots in buffer.sample_batches(stream.batch_size):
                        update_encoder(replay_images, slots, allows_class_loss and pass_index >= passes // 2)
            yield predict(images)

    return run_multi_pass() if stream.epochs else run_one_pass()


def _mask_classes(probabilities: Tensor) -> Tensor:
    """Return a (classes, images) mask of confident predictions. At most one class per image exceeds the threshold."""
    return (probabilities > CONFIDENCE_THRESHOLD).T


class _AnchoredAlignment:
    """The global and per-class alignment with the moments of the source `features`."""

    def __init__(
        self, labels: Tensor, features: Tensor, class_count: int, window_size: int, min_class_size: int, diagonal: bool
    ) -> None:
        class_masks = torch.arange(class_count, device=labels.device)[:, None] == labels
        global_moments = compute_feature_moments(features)
        class_moments = compute_feature_moments(features, class_masks, diagonal=diagonal)
        self._global = GaussianAlignment(global_moments, global_moments.ridge)
        self._per_class = GaussianAlignment(class_moments, global_moments.ridge, window_size)
        self._has_source, self._min_class_size = class_masks.any(1), min_class_size

    def compute_loss(self, features: Tensor, class_masks: Tensor, use_class_loss: bool) -> Tensor:
        loss = self._global.compute_surrogate_loss(self._global.update(features))[0]
        class_batch = self._per_class.update(features, class_masks)
        if not use_class_loss:
            return loss
        is_active = self._has_source & (self._per_class.counts >= self._min_class_size)
        return loss + (self._per_class.compute_surrogate_loss(class_batch) * is_active).mean()


class _PredictionHistory:
    """The moving average of each image's prediction, and the passes left in its exclusion after a confidence drop."""

    def __init__(self, slot_count: int, class_count: int, max_drop: float, device: torch.device) -> None:
        self._averages, self._max_drop = torch.zeros(slot_count, class_count, device=device), max_drop
        self._exclusions = torch.zeros(slot_count, dtype=torch.long, device=device)

    def clear_slots(self, slots: Tensor) -> None:
        self._averages[slots], self._exclusions[slots] = 0, 0

    def start_pass(self) -> None:
        self._exclusions -= 1

    def update(self, slots: Tensor, probabilities: Tensor) -> Tensor:
        """Record the `probabilities` of the images at `slots`, and return their (classes, images) assignment."""
        previous = self._averages[slots]
        confidence, labels = probabilities.max(1)
        has_dropped = confidence <= previous.gather(1, labels[:, None])[:, 0] - self._max_drop
        self._exclusions[slots] = torch.where(has_dropped, EXCLUSION_PASSES, self._exclusions[slots])
        self._averages[slots] = torch.where(previous == 0, probabilities, previous.lerp(probabilities, 0.9))
        return _mask_classes(self._averages[slots]) & (self._exclusions[slots] <= 0)


class _ReplayBuffer:
    """The latest `capacity` images, each with its slot in the prediction history."""

    def __init__(self, capacity: int) -> None:
        self._entries: deque[tuple[Tensor, int]] = deque(maxlen=capacity)
        self._capacity, self._added_count = capacity, 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, images: Tensor) -> Tensor:
        """Store `images`, and return their slots."""
        slots = [(self._added_count + index) % self._capacity for index in range(len(images))]
        self._entries.extend(zip(images, slots, strict=True))
        self._added_count += len(images)
        return torch.tensor(slots, device=images.device)

    def sample_batches(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield shuffled full batches, or one smaller batch, of the images that have the size of the newest."""
        entries = [entry for entry in self._entries if entry[0].shape == self._entries[-1][0].shape]
        for indices in torch.randperm(len(entries)).split(batch_size)[: max(len(entries) // batch_size, 1)]:
            images, slots = zip(*(entries[index] for index in indices.tolist()), strict=True)
            yield torch.stack(images), torch.tensor(slots, device=images[0].device)
