"""Run a method on small random models and images, without a dataset or a store."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from bench.api.prediction import Prediction
from bench.api.stream import Batch, Stream
from bench.data.mnist import MNIST_METADATA
from bench.engine.driver import Driver
from bench.engine.view_source import ViewSource
from bench.models.architectures.autoencoder import VQAutoencoder
from bench.models.build import build_model
from bench.models.loaders.dispatch import seed_global_rngs
from bench.plugins import find_method, load_plugins
from bench.transforms.augment import Augmentation

CLASS_COUNT = len(MNIST_METADATA.classes)


def draw_uniform(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def build_small_model(architecture="wrn10-1", *, image_size=16, rotation=1):
    """Build an RGB model with an autoencoder, whose running statistics differ from those of any batch."""
    with seed_global_rngs():
        model = build_model(
            architecture, replace(MNIST_METADATA, channels=3), pretext_task_count=rotation, image_size=image_size
        )
        model.autoencoder = VQAutoencoder(3, 16, 16, 4, 1)
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 2)
    return model.eval()


def run_method(method, model, images, batch_size=None, *, flips=True, view_features=None, **parameters):
    """Run `method` on a copy of `model`, and return one Prediction for all `images`.

    `view_features`, of shape (images, views, features), replaces the encoding of the views.
    """
    load_plugins(())
    batches = images.split(batch_size or len(images))
    sizes = {"size": len(images), "batch_size": len(batches[0]), "batches": len(batches)}
    views = ViewSource(lambda: model, None, 0, flips)
    if view_features is not None:
        views.encode_views = lambda batch, count, augmix: view_features[batch.ids, :count].clone()
    class_count = CLASS_COUNT if model.text_tower is None else len(model.text.class_names)
    stream = Stream(classes=class_count, augmentation=Augmentation(2, flips), epochs=0, seed=0, views=views, **sizes)
    driver = Driver(partial(find_method(method).adapt, **parameters), deepcopy(model), stream, seed=0)
    outputs, start_index = [], 0
    for batch in batches:
        outputs.append(driver.step(Batch(batch, start_index + np.arange(len(batch)), 0, start_index)))
        start_index += len(batch)
    driver.finish()
    notes = {name: torch.cat([output.notes[name] for output in outputs]) for name in outputs[0].notes}
    return Prediction(
        torch.cat([output.logits for output in outputs]), torch.cat([output.chosen for output in outputs]), notes
    )
