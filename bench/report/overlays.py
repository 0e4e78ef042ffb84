"""Draw true and predicted masks over the example images that a segmentation cell stores."""

from io import BytesIO

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from PIL import Image, ImageOps

from bench.data.base import IGNORE_INDEX
from bench.report.formatting import sanitize_text
from bench.report.layouts import Shifts
from bench.report.plots import PlotContext, select_hardest_shifts
from bench.store.pixel_counts import PICTURE_COLUMNS
from bench.store.store import Result

OPACITY = 0.55
TILE_PIXELS, GAP_PIXELS = 240, 4
TILE_INCHES = 1.3
MAX_LEGEND_ROWS = 13
_COLORS = np.resize(colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])[:, :3], (256, 3))  # dark shades first


def plot_overlays(axes: Axes, context: PlotContext) -> Shifts:
    """Draw one row per image and one column per method, for the hardest shift and the first seed.

    Returns:
        That shift, or an empty tuple if the group has no example images.
    """
    if (group := context.group).cell.task != "segmentation":
        return ()
    shift = select_hardest_shifts(group)[0]
    results = {method.label: method.get_result((shift, min(group.seeds[shift]))) for method in group.methods}
    examples = {label: _read_examples(result) for label, result in results.items() if result and result.status == "ok"}
    if not examples or not all(examples.values()):
        return ()
    reference = next(iter(examples.values()))
    hidden_classes = [IGNORE_INDEX, 0] if group.cell.metric == "dice" else [IGNORE_INDEX]  # 0 is the background
    tile_rows, classes = [], set[int]()
    for sample in sorted(set(reference).intersection(*examples.values())):
        image, true_mask, _ = reference[sample]
        masks = [np.asarray(mask) for mask in (true_mask, *(images[sample][2] for images in examples.values()))]
        classes.update(*(np.unique(mask).tolist() for mask in masks))
        images = [image, *(_blend_mask(image, mask, hidden_classes) for mask in masks)]
        tile_rows.append(np.hstack(list(map(_make_tile, images))))
    sheet, tile_width = np.vstack(tile_rows), TILE_PIXELS + GAP_PIXELS
    titles = [sanitize_text(title).replace(" ", "\n") for title in ("Image", "Labels", *examples)]
    axes.imshow(sheet)
    axes.set_xticks((np.arange(len(titles)) + 0.5) * tile_width, titles)
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelleft=False)
    axes.set_frame_on(False)
    axes.grid(False)
    names = group.cell.class_names
    handles = [Patch(color=_COLORS[index], label=names[index]) for index in sorted(classes - set(hidden_classes))]
    columns = 1 + len(handles) // MAX_LEGEND_ROWS
    axes.legend(handles=handles, title="Class", loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=columns)
    axes.figure.set(size_inches=np.array(sheet.shape[1::-1]) * TILE_INCHES / tile_width + (0.9, 0.6))
    return (shift,)


def _read_examples(result: Result) -> dict[int, list[Image.Image]]:
    """Return the image, the true mask and the predicted mask by sample index. A summary has none."""
    rows = result.read_rows() if result.path else {}
    return {
        int(rows["sample"][index]): [Image.open(BytesIO(rows[name][index])) for name in PICTURE_COLUMNS]
        for index, content in enumerate(rows.get(PICTURE_COLUMNS[0], ()))
        if content
    }


def _blend_mask(image: Image.Image, mask: np.ndarray, hidden_classes: list[int]) -> Image.Image:
    pixels, opacity = np.asarray(image.convert("RGB")), OPACITY * ~np.isin(mask, hidden_classes)[..., None]
    return Image.fromarray((pixels * (1 - opacity) + 255 * _COLORS[mask] * opacity).astype(np.uint8))


def _make_tile(image: Image.Image) -> np.ndarray:
    size = TILE_PIXELS, max(1, round(TILE_PIXELS * min(image.height / image.width, 2)))
    tile = ImageOps.pad(image.convert("RGB"), size, Image.Resampling.NEAREST, "white")
    return np.asarray(ImageOps.expand(tile, GAP_PIXELS // 2, "white"))
