"""Draw a labeled grid of one image under each corruption and severity."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bench.corruptions.jpeg import to_pil_image
from bench.schema.constants import CLEAN

MIN_TILE_SIZE = 96
GAP = 6
LINE_HEIGHT = 26
BACKGROUND_COLOR = "#d5dde5"  # white would hide the edges of bright tiles


def draw_grid(title: str, tiles: Mapping[tuple[str, int], np.ndarray]) -> Image.Image:
    """Draw one row per corruption and one column per severity. Small images are enlarged by an integer factor.

    Args:
        title: The text above the grid.
        tiles: A uint8 HWC image for each (corruption, severity).
    """
    names = list(dict.fromkeys(name for name, _ in tiles))
    severities = sorted({severity for name, severity in tiles if name != CLEAN})
    height, width = np.max([pixels.shape[:2] for pixels in tiles.values()], axis=0).tolist()
    scale = -(-MIN_TILE_SIZE // max(height, width))
    column_width, row_height = max(width * scale, MIN_TILE_SIZE) + GAP, max(height * scale, LINE_HEIGHT) + GAP
    font = ImageFont.load_default(15)
    left, top = int(max(map(font.getlength, names))) + 3 * GAP, 2 * LINE_HEIGHT
    grid_width = max(left + max(len(severities), 1) * column_width, int(font.getlength(title)) + 2 * GAP)
    grid = Image.new("RGB", (grid_width, top + len(names) * row_height), BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(grid)
    canvas.text((GAP, LINE_HEIGHT / 2), title, "black", font, "lm")
    for column, severity in enumerate(severities):
        canvas.text((left + column * column_width, 1.5 * LINE_HEIGHT), f"severity {severity}", "black", font, "lm")
    for row, name in enumerate(names):
        canvas.text((left - GAP, top + (row + 0.5) * row_height), name, "black", font, "rm")
    for (name, severity), pixels in tiles.items():
        column = 0 if name == CLEAN else severities.index(severity)
        tile = to_pil_image(pixels.repeat(scale, axis=0).repeat(scale, axis=1))
        grid.paste(tile, (left + column * column_width, top + names.index(name) * row_height))
    return grid
