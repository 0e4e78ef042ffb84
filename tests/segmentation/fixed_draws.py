"""A small network, a short stream and fixed random draws, with which the authors' code can be run identically."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench.api.stream import Batch, Stream
from bench.data.base import Preprocess
from bench.data.catalog import open_dataset
from bench.engine.driver import Driver
from bench.models.architectures.segmenters import UNet
from bench.models.model import Model
from bench.plugins import find_method, load_plugins
from bench.streams.batch_loader import to_input
from bench.transforms.augment import Augmentation

CLASS_COUNT, BATCH_SIZE, BATCH_COUNT = 3, 6, 3


def make_batches(channels):
    preprocess = Preprocess(32, channels=channels)
    digits = open_dataset("mnist-demo", Path()).train_images(preprocess).read(np.arange(BATCH_SIZE * BATCH_COUNT))
    tints = torch.tensor([0.8, 0.5, 0.7][:channels]).view(-1, 1, 1)
    ramp = torch.linspace(0.02, 0.2, 32)
    return (to_input(torch.from_numpy(digits), preprocess) * tints + ramp).split(BATCH_SIZE)


def make_network(channels):
    """Return a U-Net with random weights, and BatchNorm statistics from images that differ from the stream's."""
    unet, rng = UNet(CLASS_COUNT, channels, 4), np.random.RandomState(0)
    with torch.no_grad():
        for weight in unet.parameters():
            if weight.ndim == 4:
                weight.copy_(torch.from_numpy(rng.normal(0, 2 / weight[0].numel() ** 0.5, weight.shape)))
            elif (weight != 1).any():
                weight.zero_()
        for _ in range(30):
            unet(1.6 * torch.cat(make_batches(channels)) ** 1.5 - 1)
    return unet.eval()


class FixedStream(Stream):
    def draws(self, *shape):
        values = torch.full((BATCH_SIZE, *shape), 0.3)
        if not shape:
            return values
        if shape[-1] == 3:  # TeSLA's crops, with no horizontal shift
            values[..., 0] = 0.5
        elif shape[-1] == 12:  # TeSLA's sub-policies, which differ between images
            values[..., 0] = torch.linspace(0.02, 0.98, shape[0])[:, None]
        elif len(shape) == 1:  # TeSLA's slice indices
            values[:] = torch.linspace(0.02, 0.98, shape[0])
        else:  # OptTTA's operations, preceded by a slice index during training
            values[..., -8:] = torch.tensor([0.1, 0.8, 0.3, 0.2, 0.9, 0.3, 0.7, 0.3])
            values[..., :-8] = torch.linspace(0.02, 0.98, shape[1])[:, None]
        return values


def predict_probabilities(name, channels, epochs=0, **hyperparameters):
    """Run the method `name` on the fixed stream, and return the probabilities of the scored pass."""
    load_plugins()
    method = find_method(name)
    model = Model(
        make_network(channels), preprocess=Preprocess(channels=channels), mean=[0.5], std=[0.5], head="classifier"
    )
    sizes = {
        "size": BATCH_SIZE * BATCH_COUNT,
        "batch_size": BATCH_SIZE,
        "batches": BATCH_COUNT * (epochs + 1),
        "epochs": epochs,
    }
    stream = FixedStream(classes=CLASS_COUNT, augmentation=Augmentation(0, True), seed=0, task="segmentation", **sizes)
    adapt = partial(method.adapt, **method.get_defaults(["segmentation"]) | hyperparameters)
    driver = Driver(adapt, model.eval(), stream, 0)
    outputs = [
        driver.step(Batch(images, np.arange(BATCH_SIZE), epoch, BATCH_SIZE * index)).logits
        for epoch in range(epochs + 1)
        for index, images in enumerate(make_batches(channels))
    ]
    return torch.cat(outputs[-BATCH_COUNT:]).softmax(1)


def summarize_probabilities(probabilities):
    """Return the first class's probability at five pixels of the last image, and its mean over all pixels."""
    diagonal = probabilities[-1, 0].diagonal()[3::6]
    return [*diagonal.tolist(), probabilities[:, 0].mean().item()]
