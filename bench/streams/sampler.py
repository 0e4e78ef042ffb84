"""Generate the sample order of a stream one visit at a time, so that memory does not grow with the visit count."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from bench.data.base import Images
from bench.schema.domain_sequences import Shift, build_segments
from bench.schema.stream_spec import StreamSpec
from bench.streams.batch_loader import split_into_batches
from bench.streams.concat_images import get_image_sets
from bench.streams.label_sampling import sample_dirichlet_order, select_long_tail
from bench.utils.errors import BenchError


def check_image_sizes(images: Images, batch_size: int) -> None:
    """Raise a BenchError if `images` differ in size, so that they cannot fill batches of `batch_size`.

    Volumes may differ from each other in size, because the slices of one volume can share a batch.
    """
    for image_set in get_image_sets(images) if batch_size > 1 else []:
        sizes = image_set.sizes()
        if (sizes == sizes[0]).all():
            continue
        if (volumes := image_set.volumes) is not None:
            volume_size_count = len(np.unique(np.column_stack([volumes, sizes]), axis=0))
            if volume_size_count == len(set(volumes)) < len(volumes):
                continue
        distinct_sizes, counts = np.unique(sizes, axis=0, return_counts=True)
        height, width = distinct_sizes[counts.argmax()]
        raise BenchError(
            f"The images have {len(counts):,} different sizes (most often {width} x {height}) and the model declares "
            f"no input size, so they cannot form batches of {batch_size}. Declare the size that it was trained at "
            "(append :size=N to a weights file, or set `input_size` on a factory's network), or use --batch-size 1."
        )


class StreamSampler:
    """Order and batch the images of one stream.

    Args:
        spec: The stream type.
        domain_sequence: The shifts of the stream.
        images: The concatenated images of those shifts. All returned positions are indices into it.
    """

    def __init__(self, spec: StreamSpec, domain_sequence: Sequence[Shift], images: Images) -> None:
        self._spec, self._images, self._segments = spec, images, build_segments(spec, domain_sequence)

    @cached_property
    def _shift_positions(self) -> list[np.ndarray]:
        """The positions that each shift contributes."""
        positions, offset, ratio = [], 0, self._spec.components.get("imbalanced")
        for images in get_image_sets(self._images):
            positions.append(offset + (select_long_tail(images.labels, ratio) if ratio else np.arange(len(images))))
            offset += len(images)
        return positions

    def __len__(self) -> int:
        visit_length = sum(len(self._shift_positions[index]) for segment in self._segments for index in segment)
        return self._spec.visit_count * visit_length

    def compute_sample_ids(self, seed: int, order: str) -> np.ndarray:
        """Return an opaque ID per position: the index of the image's first occurrence in the scored pass."""
        positions, first_indices = np.unique(np.concatenate(self._sample_visit(0, 0, seed, order)), return_index=True)
        ids = np.zeros(len(self._images), np.int64)
        ids[positions] = first_indices
        return ids

    def iterate_batches(self, pass_index: int, seed: int, order: str, batch_size: int) -> Iterator[list[np.ndarray]]:
        """Yield the batches of each segment of one pass, as arrays of positions.

        Args:
            pass_index: The pass to generate. The scored pass has index 0 under both protocols.
            seed: The cell's seed.
            order: "shuffled" or "file".
            batch_size: The maximum number of images per batch.
        """
        for visit_index in range(self._spec.visit_count):
            yield from self._split_batches(self._sample_visit(pass_index, visit_index, seed, order), batch_size)

    def compute_batch_sizes(self, batch_size: int) -> list[int]:
        """Return the sizes of the batches of one visit. The sample order can only permute this list."""
        segments = self._split_batches(self._get_segment_positions(), batch_size)
        return [len(batch) for batches in segments for batch in batches]

    def _split_batches(self, segments: list[np.ndarray], batch_size: int) -> Iterator[list[np.ndarray]]:
        # A batch never crosses a segment boundary, but a sliding window does.
        for positions in [np.concatenate(segments)] if self._spec.window_size else segments:
            groups = self._group_by_volume(positions) if "volumes" in self._spec else [positions]
            yield [batch for group in groups for batch in split_into_batches(group, self._images.sizes(), batch_size)]

    def _group_by_volume(self, positions: np.ndarray) -> list[np.ndarray]:
        """Group the slices of each volume. Volumes are ordered by their first slice in `positions`."""
        assert self._images.volumes is not None
        volumes = self._images.volumes[positions]
        return [positions[volumes == volume] for volume in dict.fromkeys(volumes.tolist())]

    def _get_segment_positions(self) -> list[np.ndarray]:
        return [np.concatenate([self._shift_positions[index] for index in segment]) for segment in self._segments]

    def _sample_visit(self, pass_index: int, visit_index: int, seed: int, order: str) -> list[np.ndarray]:
        """Return the ordered positions of each segment of one visit."""
        segments = []
        for segment_index, positions in enumerate(self._get_segment_positions(), visit_index * len(self._segments)):
            # The first segment has the same order as a single-shift stream of its shift.
            rng = np.random.default_rng([seed, pass_index, 1 + segment_index])
            if order != "file" or "mixed" in self._spec:
                positions = positions[rng.permutation(len(positions))]
            if "sorted" in self._spec:
                positions = positions[np.argsort(self._images.labels[positions], kind="stable")]
            if concentration := self._spec.components.get("dirichlet"):
                positions = positions[sample_dirichlet_order(self._images.labels[positions], concentration, rng)]
            segments.append(positions)
        return segments
