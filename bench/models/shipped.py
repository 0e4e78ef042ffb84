"""Locate the trained checkpoints that are part of the package."""

from pathlib import Path

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"


def find_shipped_checkpoints(source: str, architecture: str) -> dict[str, Path]:
    """Return the shipped checkpoints of `architecture` that were trained on the dataset `source`, by recipe."""
    paths = sorted(WEIGHTS_DIRECTORY.glob("*/*.safetensors"))
    return {
        recipe: path
        for path in paths
        for name, _, recipe in [path.stem.rpartition("-")]
        if (path.parent.name, name) == (source, architecture)
    }
