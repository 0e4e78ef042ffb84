"""Each method in the form of published code: fp32, one image or batch at a time, per-image augmentation.

Every `run_` function adapts `model` to `images` and returns the predicted labels.
"""

import random
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from bench.methods.shared import losses
from bench.methods.shared.norms import find_batch_norms, train_only_norms, use_batch_statistics
from bench.methods.shared.operations import OPERATIONS
from bench.models.model import Model, record_layer_inputs
from bench.optimizers import descend

Images = np.ndarray | list[Path]
Baseline = Callable[[Model, Images, int], list[int]]
WORKER_COUNT = 4  # as in TeSLA's and Döbler et al.'s data loaders; TTT's has one worker
to_tensor = transforms.ToTensor()
crop_and_flip = transforms.Compose([transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), to_tensor])
weak_view = transforms.Compose(
    [to_tensor, transforms.Resize(36), transforms.RandomResizedCrop(32, (0.8, 1)), transforms.RandomHorizontalFlip()]
)


class TransformedImages(Dataset[Tensor]):
    """Images that are decoded and transformed one at a time."""

    def __init__(self, images: Images, transform: Callable[[Any], Tensor]) -> None:
        self.images, self.transform = images, transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        image = self.images[index]
        return self.transform(Image.open(image).convert("RGB") if isinstance(image, Path) else Image.fromarray(image))


def iterate_batches(images: Images, model: Model, batch_size: int) -> Any:
    """Return an iterable of float NCHW batches on the device of `model`."""
    device = model.mean.device
    if isinstance(images, np.ndarray):  # RobustBench moves a whole CIFAR cell to the device.
        return (torch.from_numpy(images).to(device).permute(0, 3, 1, 2).contiguous() / 255).split(batch_size)
    loader = DataLoader(TransformedImages(images, to_tensor), batch_size, num_workers=WORKER_COUNT)
    return (batch.to(device) for batch in loader)


@torch.no_grad()
def run_natural(model: Model, images: Images, batch_size: int) -> list[int]:
    """Predict without adaptation."""
    return torch.cat([model(batch).argmax(1) for batch in iterate_batches(images, model, batch_size)]).tolist()


def run_bn(model: Model, images: Images, batch_size: int) -> list[int]:
    """Predict with the BatchNorm statistics of each batch."""
    use_batch_statistics(model)
    return run_natural(model, images, batch_size)


def run_tent(model: Model, images: Images, batch_size: int) -> list[int]:
    """Run TENT: one entropy minimization step per batch on the normalization layers."""
    use_batch_statistics(model)
    weights, labels = train_only_norms(model), []
    is_cifar = isinstance(images, np.ndarray)
    optimizer = torch.optim.Adam(weights, 1e-3) if is_cifar else torch.optim.SGD(weights, 2.5e-4, momentum=0.9)
    for batch in iterate_batches(images, model, batch_size):
        logits = model(batch)
        descend(optimizer, losses.entropy(logits).mean())
        labels.append(logits.argmax(1))
    return torch.cat(labels).tolist()


def run_ttt(model: Model, images: Images, _: int, step_count: int = 10, reset: bool = True) -> list[int]:
    """Run TTT with `step_count` rotation steps per image. If `reset`, restore the weights before each image."""
    initial_state, device, labels = deepcopy(model.state_dict()), model.mean.device, []
    optimizer = torch.optim.SGD([*model.trunk.parameters(), *model.rotation.parameters()], 1e-3)
    for image in map(Image.fromarray, np.asarray(images)):
        if reset:
            model.load_state_dict(initial_state)
        for _ in range(step_count):
            rotations = torch.randint(4, (32,))
            views = torch.stack([crop_and_flip(image).rot90(rotation, (1, 2)) for rotation in rotations.tolist()])
            descend(
                optimizer, F.cross_entropy(model.predict_rotation(model.encode(views.to(device))), rotations.to(device))
            )
        with torch.no_grad():
            labels.append(int(model(to_tensor(image)[None].to(device)).argmax()))
    return labels


def run_ttcp(model: Model, images: Images, _: int) -> list[int]:
    """Run TTCP on each image, or TTCP++ if `model` has an autoencoder."""
    model.requires_grad_(False).trunk.requires_grad_(True)
    initial_state, labels = deepcopy(model.trunk.state_dict()), []
    optimizer = torch.optim.SGD(model.trunk.parameters(), 1e-3)
    for image in iterate_batches(images, model, 1):
        model.trunk.load_state_dict(initial_state)
        upright, votes = image if model.autoencoder is None else model.reconstruct(image), Counter[int]()
        for rotation in torch.randint(4, (10,)).tolist():
            logits = model.predict_rotation(model.encode(upright.rot90(rotation, (2, 3))))
            with torch.no_grad():
                votes[int(model(upright).argmax())] += int(logits.argmax()) == rotation
            descend(optimizer, -logits.log_softmax(1)[0, rotation])
        labels.append(votes.most_common(1)[0][0])
    return labels


def make_five_views(image: Image.Image) -> Tensor:
    """Return `image` and four weak augmentations of it, as one tensor of shape (5, C, H, W)."""
    return torch.stack([to_tensor(image), *(weak_view(image) for _ in range(4))])


def run_tesla(model: Model, images: Images, batch_size: int) -> list[int]:
    """Run TeSLA, which applies its learned augmentations to one image at a time."""
    device, labels = model.mean.device, []
    model.train().head.requires_grad_(False)
    teacher = deepcopy(model).requires_grad_(False)
    norm_layers, pairs = find_batch_norms(teacher), list(combinations(OPERATIONS.values(), 2))
    pair_logits = torch.zeros(len(pairs), device=device, requires_grad=True)
    magnitudes = torch.zeros(len(pairs), 2, device=device, requires_grad=True)
    student_optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    policy_optimizer = torch.optim.Adam([pair_logits, magnitudes], 0.1)

    def apply_policy(batch: Tensor, indices: Tensor) -> Tensor:
        results, strengths = [], magnitudes.sigmoid()
        for image, index in zip(batch.split(1), indices.tolist(), strict=True):
            for operation, strength in zip(pairs[index], strengths[index], strict=True):
                sign = random.choice((-1, 1)) if operation.is_geometric else 1
                value = sign * (operation.low + strength * (operation.high - operation.low))
                image = operation.apply(image, value.view(1, 1, 1, 1)).clamp(0, 1)
            results.append(image)
        return torch.cat(results)

    def run_teacher(batch: Tensor) -> tuple[Tensor, list[Tensor]]:
        with record_layer_inputs(norm_layers) as inputs:
            return teacher(batch), [values.mean((2, 3)) for _, values in inputs]

    for views in DataLoader(TransformedImages(images, make_five_views), batch_size, num_workers=WORKER_COUNT):
        views = views.to(device)
        batch, sampled = views[:, random.randrange(5)], torch.randint(len(pairs), (len(views),), device=device)
        (_, clean_means), (logits, means) = run_teacher(batch), run_teacher(apply_policy(batch, sampled))
        errors = [(mean - target).square().mean(1) for mean, target in zip(means, clean_means, strict=True)]
        cost = torch.stack(errors).mean(0) - losses.entropy(logits)
        descend(policy_optimizer, (cost + cost.detach() * pair_logits.log_softmax(0)[sampled]).mean())
        with torch.no_grad():
            adversarial = apply_policy(batch, torch.multinomial(pair_logits.softmax(0), len(batch), replacement=True))
            target = torch.stack([teacher(view).softmax(1) for view in reversed(views.unbind(1))]).mean(0)
        logits = model(batch)
        loss = losses.flipped_cross_entropy(target, logits) + losses.kl_divergence(target, model(adversarial))
        descend(student_optimizer, loss.mean() - losses.marginal_entropy(logits))
        with torch.no_grad():
            for teacher_weight, student_weight in zip(teacher.parameters(), model.parameters(), strict=True):
                teacher_weight.lerp_(student_weight, 0.01)
            labels += teacher.eval()(views[:, 0]).argmax(1).tolist()
            teacher.train()
    return labels


def run_training(model: Model, images: Images, batch_size: int) -> list[int]:
    """Train for one epoch with the jt recipe on random labels, and return the last batch's predicted rotations."""
    device, optimizer = model.mean.device, torch.optim.SGD(model.train().parameters(), 0.1, 0.9, weight_decay=5e-4)
    for batch in DataLoader(TransformedImages(images, crop_and_flip), batch_size, shuffle=True, num_workers=1):
        rotations = torch.arange(4).repeat_interleave(len(batch))
        rotated = torch.stack([image.rot90(rotation, (1, 2)) for rotation in range(4) for image in batch])
        class_loss = F.cross_entropy(model(batch.to(device)), torch.randint(10, (len(batch),)).to(device))
        logits = model.predict_rotation(model.encode(rotated.to(device)))
        descend(optimizer, class_loss + F.cross_entropy(logits, rotations.to(device)))
    return logits.argmax(1).tolist()


BASELINES: dict[str, Baseline] = {
    "natural": run_natural,
    "bn": run_bn,
    "tent": run_tent,
    "ttt": run_ttt,
    "ttt-online": partial(run_ttt, step_count=1, reset=False),
    "ttcp": run_ttcp,
    "ttcp++": run_ttcp,
    "tesla": run_tesla,
    "train": run_training,
}
