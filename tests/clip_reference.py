"""The inputs on which the authors' code of the CLIP methods produced the outputs in clip/reference_outputs.npz.

The stored features come from ViT-B/16 on ImageNet-A. They are projected to 32 dimensions in a way that preserves their
logits for 8 classes. "views" has 21 rows of 21 views, three from each of 7 images. "single" has 200 images with one
view, and "short" has the first 12 of them.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tiny_clip import CLASS_NAMES, IMAGE_SIZE

from bench.data.mnist import MNIST_METADATA
from bench.models.source import load_source_model

REFERENCE_PATH = Path(__file__).with_name("clip") / "reference_outputs.npz"
TRAINING_BATCH_SIZE = 6

# Each case has a method, the name of its input features, and hyperparameters. Small capacities force evictions.
FROZEN_CASES = {
    "tda-single": ("tda", "single", {}),
    "tda-views": ("tda", "views", {"views": 21, "capacity": 2, "negative_capacity": 1}),
    "boostadapter-first": ("boostadapter", "views", {"views": 21, "capacity": 2, "negative_capacity": 1}),
    "boostadapter-mean": ("boostadapter", "views", {"views": 21, "average_views": True, "extra_capacity": 0}),
    "dmn-single": ("dmn", "single", {"views": 1, "capacity": 5}),
    "dmn-views": ("dmn", "views", {"views": 21, "capacity": 2}),
    # At its default rates, OnZeta amplifies rounding errors on a longer stream of these features.
    "onzeta-short": ("onzeta", "short", {}),
    "onzeta-slow": ("onzeta", "single", {"proxy_lr": 0.01, "balance_lr": 2, "balance": 0.8}),
    "zero": ("zero", "views", {"views": 21}),
    "vte": ("vte", "views", {"views": 21, "templates": "model"}),
    "mta": ("mta", "views", {"views": 21}),
}
# Each case has a method, the templates of its authors' classifier, and hyperparameters.
TRAINING_CASES = {
    "batclip-adamw": ("batclip", "single", {"lr": 0.01}),
    "batclip-adam": ("batclip", "single", {"lr": 0.01, "optimizer": "adam"}),
    "watt": ("watt", "single", {"lr": 1e-3, "rounds": 2}),
    "clipartt": ("clipartt", "no-period", {}),
    "mint": ("mint", "ensemble7", {"prior": 20}),
}


def read_unit_features(name):
    with np.load(REFERENCE_PATH) as arrays:
        return F.normalize(torch.from_numpy(arrays[f"features-{name}"]).float(), dim=-1)


def make_training_images():
    """Return three batches of blocky random images. The last batch is smaller."""
    blocks = torch.from_numpy(np.random.RandomState(0).rand(3 * TRAINING_BATCH_SIZE - 2, 3, 2, 2)).float()
    return F.interpolate(blocks, IMAGE_SIZE)


def save_reference_clip(directory):
    """Write a small CLIP whose weights come from NumPy's frozen generator, not from open_clip's initialization."""
    import open_clip

    config = {
        "embed_dim": 32,
        "quick_gelu": True,
        "vision_cfg": {"image_size": IMAGE_SIZE, "patch_size": 16, "width": 64, "layers": 2},
        "text_cfg": {"width": 64, "heads": 1, "layers": 2},
    }
    generator, weights = np.random.RandomState(0), open_clip.CLIP(**config).state_dict()
    for name, weight in sorted(weights.items()):
        values = torch.as_tensor(generator.uniform(-1, 1, weight.shape))
        if weight.ndim > 1:
            gain = 8 if "out_proj" in name else 1  # so that the images get different labels
            weight.copy_(gain * values * math.sqrt(3 / weight[0].numel()))
        else:
            weight.copy_(0.02 * values + name.endswith(".weight"))
    weights["logit_scale"].fill_(math.log(100))
    save_file(weights, directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    (directory / "no-period").write_text("a photo of a {}")


def load_reference_clip(directory, templates):
    templates = directory / templates if templates == "no-period" else templates
    spec = f"clip:local-dir:{directory}:templates={templates}"
    return load_source_model(spec, replace(MNIST_METADATA, classes=CLASS_NAMES)).model
