"""A CLIP with random weights that is small enough for tests of the mechanics."""

import json
import tempfile
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from bench.data.mnist import MNIST_METADATA
from bench.models.loaders.dispatch import seed_global_rngs
from bench.models.source import load_source_model

IMAGE_SIZE = 32
CLASS_NAMES = ("cat", "dog", "sea lion", "car", "great white shark", "tree", "ship", "bird", "fire truck", "frog")


def save_tiny_clip(directory, *, feature_count=16, **text_config):
    """Write the model's files into `directory`, and return its spec."""
    import open_clip

    config = {
        "embed_dim": feature_count,
        "quick_gelu": True,
        "vision_cfg": {"image_size": IMAGE_SIZE, "patch_size": 8, "width": 16, "head_width": 8, "layers": 2},
        "text_cfg": {"width": 16, "heads": 2, "layers": 2} | text_config,
    }
    with seed_global_rngs():
        clip = open_clip.CLIP(**config, init_logit_scale=torch.tensor(100.0).log().item())
    directory.mkdir(parents=True, exist_ok=True)
    save_file(clip.state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"clip:local-dir:{directory}"


@cache
def _load_tiny_clip(class_names, templates, feature_count):
    with tempfile.TemporaryDirectory() as directory:
        spec = save_tiny_clip(Path(directory), feature_count=feature_count)
        return load_source_model(f"{spec}:templates={templates}", replace(MNIST_METADATA, classes=class_names)).model


def build_tiny_clip(class_names=CLASS_NAMES, templates="single", feature_count=16):
    """Return a new `Model` for RGB images of IMAGE_SIZE pixels, with a frozen text tower."""
    model = deepcopy(_load_tiny_clip(tuple(class_names), templates, feature_count))
    model.text.requires_grad_(False)
    return model


def build_feature_model(class_features, logit_scale=100.0):
    """Return a `Model` that classifies with the unit `class_features`, for tests on stored view features."""
    class_count, feature_count = class_features.shape
    model = build_tiny_clip([f"class {index}" for index in range(class_count)], feature_count=feature_count)
    model.text.logit_scale, model.text.class_features = logit_scale, class_features.clone()
    model.head.weight = logit_scale * class_features
    return model
