"""TeSLA's 14 image operations, differentiable with respect to both the images and one parameter per image."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.transforms.color_ops import to_grayscale
from bench.transforms.pixel_ops import ImageOperation, autocontrast, equalize, posterize, smooth_images, solarize
from bench.transforms.warps import apply_warps


@dataclass(frozen=True)
class Operation:
    """An image operation and the range of its parameter.

    Attributes:
        apply: Takes images in [0, 1] and parameters of the shape (images, 1, 1, 1).
        low: The parameter at magnitude 0.
        high: The parameter at magnitude 1.
        geometric: Whether it moves pixels. Its parameter then gets a random sign, and the opposite sign inverts it.
    """

    apply: ImageOperation
    low: float = 0.0
    high: float = 1.0
    is_geometric: bool = False

    def apply_and_clamp(self, images: Tensor, values: Tensor) -> Tensor:
        """Apply the operation with the parameters `values`, and clamp the result to [0, 1]."""
        return self.apply(images, values).clamp(0, 1)


def _make_affine(get_entries: Callable[[Tensor], tuple[Tensor | float, ...]], low: float, high: float) -> Operation:
    """Build a geometric operation from a function that returns the six entries of its 2 × 3 matrix."""

    def apply(images: Tensor, value: Tensor) -> Tensor:
        entries = [term if isinstance(term, Tensor) else torch.full_like(value, term) for term in get_entries(value)]
        return apply_warps(images, torch.stack(entries, -1).view(-1, 2, 3), padding_mode="reflection")

    return Operation(apply, low, high, is_geometric=True)


def _make_blend(get_baseline: Callable[[Tensor], Tensor]) -> Operation:
    """Build an operation that interpolates from `get_baseline(images)`, at 0, to the images, at 1."""
    return Operation(lambda images, value: torch.lerp(get_baseline(images), images, value), 0.1, 1.9)


def _make_straight_through(
    operation: ImageOperation, get_image_gradient: Callable[[Tensor, Tensor], Tensor | float] = lambda *_: 1
) -> ImageOperation:
    """Give `operation` the derivative 1 for its parameter and `get_image_gradient(images, value)` for the images."""

    def apply(images: Tensor, value: Tensor) -> Tensor:
        detached = images.detach(), value.detach()
        if not (images.requires_grad or value.requires_grad):
            return operation(*detached)
        return operation(*detached) + (value - detached[1]) + get_image_gradient(*detached) * (images - detached[0])

    return apply


OPERATIONS = {
    "shear-x": _make_affine(lambda shear: (1, shear, 0, 0, 1, 0), -0.3, 0.3),
    "shear-y": _make_affine(lambda shear: (1, 0, 0, shear, 1, 0), -0.3, 0.3),
    "translate-x": _make_affine(lambda shift: (1, 0, shift, 0, 1, 0), -0.45, 0.45),
    "translate-y": _make_affine(lambda shift: (1, 0, 0, 0, 1, shift), -0.45, 0.45),
    "contrast": _make_blend(lambda images: images.mean((1, 2, 3), keepdim=True)),
    "colour": _make_blend(to_grayscale),
    "brightness": _make_blend(torch.zeros_like),
    "sharpness": _make_blend(smooth_images),
    # Both bounds are equal in the released code, so the angle cannot be learned.
    "rotate": _make_affine(
        lambda angle: (angle.cos(), angle.sin(), 0, -angle.sin(), angle.cos(), 0), -math.pi / 6, -math.pi / 6
    ),
    "autocontrast": Operation(_make_straight_through(autocontrast)),
    "invert": Operation(_make_straight_through(lambda images, _: 1 - images, lambda *_: -1)),
    "equalize": Operation(_make_straight_through(equalize)),
    "solarize": Operation(_make_straight_through(solarize, lambda images, threshold: 2 * (images < threshold))),
    "posterize": Operation(_make_straight_through(posterize), 4, 8),
}
