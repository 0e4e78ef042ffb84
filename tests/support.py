"""Helpers shared by the tests of several packages."""

import numpy as np
import torch

from bench.api.declarations import read_builtin_declarations
from bench.api.method import TASKS

CLIP_METHODS = [name for name, entry in read_builtin_declarations().items() if "text" in entry.get("needs", ())]
VIT_METHODS = [
    name
    for name, entry in read_builtin_declarations().items()
    if {"attention", "class-token"} & {*entry.get("needs", ())}
]
CLASSIFICATION_METHODS = [  # those that run on a CNN
    name
    for name, declaration in read_builtin_declarations().items()
    if "classification" in declaration.get("tasks", TASKS) and name not in CLIP_METHODS + VIT_METHODS
]


def load_oracle_stream(real_data):
    """Return the noisy CIFAR-10 test images (uint8, NHWC) that the authors' code was run on, and their labels."""
    records = np.fromfile(real_data / "cifar-10-batches-bin" / "test_batch.bin", np.uint8).reshape(10_000, -1)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) / 255.0
    noisy_images = np.clip(images + np.random.RandomState(0).normal(0, 0.10, images.shape), 0, 1)
    return (noisy_images * 255).astype(np.uint8), records[:, 0]


def compute_accuracy(rows):
    return 100 * (rows.prediction == rows.label).mean()


def compute_logits(**options):
    """Run one cell and return its logits in stream order. The store keeps only metrics derived from them."""
    from bench.config.sweep_config import build_sweep_config
    from bench.engine.cell_runner import CellRunner
    from bench.sweep import plan_sweep

    plan = plan_sweep(build_sweep_config(**options))
    (spec,) = plan.cell_specs
    run, outputs = CellRunner(plan.build_job(spec), plan.builder.device), []
    step = run.driver.step
    run.driver.step = lambda batch: outputs.append(step(batch)) or outputs[-1]
    for _ in run.iterate_steps():
        pass
    return torch.cat([output.logits for output in outputs]).cpu()
