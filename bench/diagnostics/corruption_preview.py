"""Draw one image, from a file or a dataset, under each corruption and severity."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from bench.corruptions.jpeg import to_pil_image
from bench.corruptions.registry import bind_corruption, get_severity_counts, select_constants
from bench.data.base import Dataset, Preprocess
from bench.data.corruption_spec import CorruptionSpec
from bench.data.decode import convert_to_rgb, open_image
from bench.data.shifts import CleanDataset
from bench.diagnostics.image_grid import draw_grid
from bench.schema.constants import CLEAN
from bench.schema.corruption_groups import expand
from bench.utils.console import print_status, track_progress
from bench.utils.errors import BenchError

MAX_IMAGE_SIZE = 320  # a larger image is downscaled before it is corrupted, to limit the size of the grid


@dataclass(frozen=True)
class CorruptionPreview:
    """The options of `bench show`. None selects all available corruptions or severities."""

    corruptions: list[str] | None
    severities: list[int] | None
    seed: int

    def draw_file(self, path: Path) -> Image.Image:
        """Return the grid for the image file `path`."""
        try:
            with path.open("rb") as file:
                image = np.asarray(convert_to_rgb(open_image(file)))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise BenchError(f"Cannot read {path}: {cause}. Pass an image file, or use --dataset.") from error
        return self._draw_grid(path.name, image, sample=0, constants=None, jpeg=False)

    def draw_dataset_image(self, dataset: Dataset, index: int) -> Image.Image:
        """Return the grid for the test image `index` of `dataset`, in the order that `--limit` uses."""
        title, indices = f"{dataset.metadata.name}, image {index}", np.array([index])
        preprocess = Preprocess(dataset.metadata.side, channels=dataset.metadata.channels)
        if isinstance(dataset, CleanDataset):
            clean = dataset.clean_images(dataset.get_corruption_preprocess(preprocess), None)
            if index >= len(clean):
                raise BenchError(f"{dataset.metadata.name} has no image {index}. Use --index 0 to {len(clean) - 1}.")
            image, sample = clean.read(indices)[0], clean.samples[index]
            return self._draw_grid(title, image, sample, dataset.constants, dataset.jpeg)
        tiles = {
            shift: dataset.test_images(*shift, seed=0, limit=index + 1, preprocess=preprocess).read(indices)[0]
            for shift in dataset.expand_shifts(self.corruptions or list(dataset.metadata.corruptions), self.severities)
        }
        return draw_grid(f"{title}: released files", tiles)

    def _draw_grid(self, title: str, image: np.ndarray, sample: int, constants: str | None, jpeg: bool) -> Image.Image:
        """Corrupt `image` as a run does for the sample index `sample`, and return the grid."""
        if max(image.shape) > MAX_IMAGE_SIZE:
            thumbnail = to_pil_image(image)
            thumbnail.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
            image = np.atleast_3d(np.asarray(thumbnail))
            title += f", downscaled to {thumbnail.width} x {thumbnail.height}"
        constants = constants or select_constants(min(image.shape[:2]))
        severity_counts = get_severity_counts(constants)
        specs = [
            CorruptionSpec(name, severity, seed=self.seed, constants=constants, jpeg=jpeg)
            for name in expand(self.corruptions or self._list_available(constants))
            if name != CLEAN
            for severity in self.severities or range(1, severity_counts.get(name, 1) + 1)
        ]
        tiles = {(CLEAN, 0): image}
        with track_progress("Drawing", len(specs)) as advance:
            for spec in specs:
                record = spec.encode_image(image, sample)
                tiles[spec.name, spec.severity] = spec.decode_records([record], *image.shape[:2])[0]
                advance(1)
        return draw_grid(f"{title}: generated with the {constants} constants, seed {self.seed}", tiles)

    def _list_available(self, constants: str) -> list[str]:
        """Return the corruptions that define the requested severities and whose files are readable."""
        names, errors = [], []
        for name in get_severity_counts(constants):
            try:
                bind_corruption(name, max(self.severities or [1]), constants)
                names.append(name)
            except BenchError as error:
                errors.append(error)
        if not names:
            raise errors[0]
        for reason in errors:
            print_status(f"Skipped: {reason}")
        return names
