"""Open the images of the streams that a sweep requests from one dataset."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from bench.config.sweep_config import SweepConfig
from bench.data.base import Dataset, Images, Preprocess
from bench.data.split import get_corruption_dataset, open_split_images
from bench.schema.constants import CLEAN
from bench.schema.domain_sequences import Shift
from bench.schema.stream_spec import STREAM_COMPONENTS, parse_stream
from bench.streams.concat_images import ConcatImages
from bench.streams.sampler import StreamSampler, check_image_sizes
from bench.utils.errors import BenchError

MAX_STREAM_IMAGES = 100_000_000


@dataclass(frozen=True, eq=False)
class StreamData:
    """The images of one stream. All methods on one model share them."""

    images: Images
    clean_images: Images | None  # for measuring forgetting
    length: int  # the number of predictions, with repeated and dropped images accounted for
    note: str  # a sentence for the caption, or an empty string


class StreamDataCache:
    """Open each set of a dataset's images on first use, and share it between cells."""

    def __init__(self, dataset: Dataset, config: SweepConfig) -> None:
        self.dataset, self._config = dataset, config
        self.get_stream_data = cache(self._open_stream)
        self.get_source_images = cache(dataset.source_images)
        self.check_image_sizes = cache(check_image_sizes)
        self._get_shift_images = cache(self._open_shift)

    @cached_property
    def shifts(self) -> list[Shift]:
        """The (corruption, severity) pairs that the sweep selects."""
        config = self._config
        names = config.corruptions or list(self.dataset.metadata.corruptions)
        return get_corruption_dataset(self.dataset, config.split).expand_shifts(names, config.severities)

    def get_image_size(self, preprocess: Preprocess) -> int:
        """Return the edge length of the model's input in pixels, or the median if the images differ in size."""
        if image_size := preprocess.size or self.dataset.metadata.side:
            return image_size
        # --limit is not applied, because it must not change a method's defaults.
        return int(np.median(self.dataset.test_images(CLEAN, 0, seed=0, limit=None, preprocess=preprocess).sizes()))

    def _open_shift(self, shift: Shift, seed: int, preprocess: Preprocess) -> Images:
        return open_split_images(self.dataset, self._config.split, shift, seed, self._config.limit, preprocess)

    def _open_stream(self, stream: str, shifts: tuple[Shift, ...], seed: int, preprocess: Preprocess) -> StreamData:
        spec, image_sets = parse_stream(stream), [self._get_shift_images(shift, seed, preprocess) for shift in shifts]
        images = ConcatImages(image_sets) if spec.spans_shifts else image_sets[0]
        if (length := len(StreamSampler(spec, shifts, images))) > MAX_STREAM_IMAGES:
            raise BenchError(
                f"The stream {stream} has {length:,} images, but the maximum is {MAX_STREAM_IMAGES:,}. "
                "Reduce the number of visits, or set --limit."
            )
        # A stream that keeps state across shifts or visits measures forgetting by default.
        is_long = (spec.spans_shifts or spec.visit_count > 1) and "episodic" not in spec
        default_count = min(len(image_sets[0]), STREAM_COMPONENTS["forgetting"].default) if is_long else 0
        clean_count = int(spec.components.get("forgetting", default_count))
        clean_images = self.dataset.source_test_images(preprocess, clean_count) if clean_count else None
        if clean_count and clean_images is None and "forgetting" in spec:
            raise BenchError(
                f"The stream {stream} needs clean test images of the source domain, and {self.dataset.metadata.name} "
                "has none on disk. Add them, or remove +forgetting."
            )
        size_count = 1 if image_sets[0].volumes is None else len(np.unique(image_sets[0].sizes(), axis=0))
        note = f"The slices have {size_count:,} sizes, and each batch contains one size." if size_count > 1 else ""
        return StreamData(images, clean_images, length, note)
