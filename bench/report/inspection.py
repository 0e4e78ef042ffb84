"""Draw the figures of `bench inspect`."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score

from bench.report.figures import add_caption, save_figures, use_figure_style
from bench.report.formatting import format_settings, format_shifts, sanitize_text
from bench.store.cell import Cell
from bench.utils.files import slugify

MAX_LEGEND_CLASSES = 20
PERPLEXITY = 30


class Outputs(NamedTuple):
    """A model's predicted classes, and the inputs of its last linear layer."""

    predictions: np.ndarray
    features: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """A model's outputs before and after adaptation, and examples of the method's learned augmentations."""

    cell: Cell
    classes: tuple[str, ...]
    labels: np.ndarray
    before: Outputs
    after: Outputs
    augmented: dict[str, np.ndarray]  # NHWC images in [0, 1], by title


@use_figure_style()
def write_inspection(inspection: Inspection, directory: Path) -> list[Path]:
    """Write the figures of `inspection` to `directory`, and return their paths."""
    cell, figures = inspection.cell, {"features": _draw_features(inspection)}
    if inspection.augmented:
        figures["augmentations"] = _draw_augmentations(inspection)
    return list(save_figures(figures, directory, f"{slugify(cell.dataset)}-{slugify(cell.method)}"))


def compute_silhouette_score(features: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the silhouette score (-1 to 1) of `features` by cosine distance, or None if `labels` do not define one."""
    return silhouette_score(features, labels, metric="cosine") if 1 < len(set(labels)) < len(labels) else None


def _draw_features(inspection: Inspection) -> Figure:
    figure, labels = Figure(figsize=(9, 4.4), layout="constrained"), inspection.labels
    classes, perplexity = np.unique(labels), min(PERPLEXITY, (len(labels) - 1) / 3)
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    outputs = {"Source model": inspection.before, f"After {inspection.cell.method}": inspection.after}
    for axes, (title, (predictions, features)) in zip(figure.subplots(1, 2), outputs.items(), strict=True):
        points = TSNE(perplexity=perplexity, metric="cosine", init="random", random_state=0).fit_transform(features)
        for index, label in enumerate(classes):
            axes.scatter(*points[labels == label].T, 9, [palette(index % palette.N)], lw=0)
        score = compute_silhouette_score(features, labels)
        silhouette = "" if score is None else f", silhouette {score:.2f}"
        axes.set_title(sanitize_text(f"{title}: {np.mean(predictions == labels):.1%} accuracy{silhouette}"))
        axes.set_axis_off()
    if len(classes) <= MAX_LEGEND_CLASSES:
        names = [sanitize_text(inspection.classes[label]) for label in classes]
        figure.legend(list(axes.collections), names, loc="outside right upper", frameon=False, markerscale=2)
    caption = (
        f"t-SNE of the last linear layer's input for {len(labels):,} images, colored by label. The silhouette score "
        "uses the cosine distance between features. The right panel shows the model at the end of the stream, so its "
        "accuracy differs from the online accuracy in the tables."
    )
    add_caption(figure, f"{caption} {_describe_cell(inspection.cell)}")
    return figure


def _draw_augmentations(inspection: Inspection) -> Figure:
    rows = inspection.augmented
    figure = Figure(figsize=(8, 0.4 + 0.75 * len(rows)), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        padding = [(0, 0), (0, 0), (1 + images.shape[2] // 32, 0), (0, 0)]
        strip = np.hstack(list(np.pad(images, padding, constant_values=1)))
        axes.imshow(strip, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_ylabel(sanitize_text(title), rotation=0, ha="right", va="center")
        axes.set(xticks=[], yticks=[], frame_on=False)
    caption = "The most probable sub-policies at the end of the stream, with their probabilities, at the learned"
    add_caption(figure, f"{caption} magnitudes. {_describe_cell(inspection.cell)}")
    return figure


def _describe_cell(cell: Cell) -> str:
    method = f"{cell.method} {format_settings(cell.overrides)}".strip()
    shifts = "generated " * cell.generated + format_shifts(cell.domain_sequence)
    protocol = cell.protocol + f" with {cell.epochs} unscored passes" * bool(cell.epochs)
    return f"{method} on {cell.dataset}, {cell.model}; {shifts}; n = {cell.n:,}; seed {cell.seed}; {protocol}."
