"""Random resized crops of an image of any size, with the distribution of torchvision's `RandomResizedCrop`."""

import numpy as np
from PIL import Image

MIN_AREA, MAX_ASPECT_RATIO, ATTEMPT_COUNT = 0.08, 4 / 3, 10
CROP_DRAWS = 3 + 2 * ATTEMPT_COUNT  # The flip, the left and top edges, and the area and aspect ratio of each attempt.


def sample_crop_box(width: int, height: int, draws: np.ndarray) -> tuple[int, int, int, int]:
    """Return the (left, top, right, bottom) of a random box in an image, given `CROP_DRAWS` numbers in [0, 1)."""
    _, left_draw, top_draw, *attempt_draws = draws.tolist()
    for area_draw, ratio_draw in zip(attempt_draws[::2], attempt_draws[1::2], strict=True):
        area, ratio = width * height * (MIN_AREA + (1 - MIN_AREA) * area_draw), MAX_ASPECT_RATIO ** (2 * ratio_draw - 1)
        box_width, box_height = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        if 0 < box_width <= width and 0 < box_height <= height:
            left, top = int(left_draw * (width - box_width + 1)), int(top_draw * (height - box_height + 1))
            break
    else:
        box_width, box_height = (
            min(width, round(height * MAX_ASPECT_RATIO)),
            min(height, round(width * MAX_ASPECT_RATIO)),
        )
        left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def cut_resized_crop(image: Image.Image, draws: np.ndarray, size: tuple[int, int], flips: bool) -> np.ndarray:
    """Return a random crop of the RGB `image` as a uint8 HWC array.

    Args:
        image: The uncropped image.
        draws: `CROP_DRAWS` numbers in [0, 1).
        size: The (width, height) of the result.
        flips: Whether half of all crops are flipped horizontally.
    """
    pixels = np.asarray(image.crop(sample_crop_box(*image.size, draws)).resize(size, Image.Resampling.BILINEAR))
    return pixels[:, ::-1] if flips and draws[0] < 0.5 else pixels
