"""The outputs of the authors' code for TPT, C-TPT and TPS, on ViT-B/16's features of 64 views of ImageNet-A images."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F


def read_prompt_reference():
    """Return the inputs for 12 of ImageNet-A's classes, and the logits of each case under the key METHOD-STEPS."""
    with np.load(Path(__file__).with_name("clip") / "prompt_reference.npz") as arrays:
        reference = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return reference | {"view_features": F.normalize(reference["view_features"].float(), dim=-1)}
