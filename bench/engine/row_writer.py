"""Collect the per-image rows of a cell, in memory that does not grow with the stream."""

from tempfile import SpooledTemporaryFile

import numpy as np
import torch
from torch import Tensor

from bench.api.prediction import Prediction
from bench.data.base import Images
from bench.engine.logit_checks import make_non_finite_error
from bench.engine.mask_scores import MaskScorer
from bench.utils.errors import ContractError

# Predictions stay on the device up to these limits, because each transfer blocks the host.
MAX_BUFFERED_BATCHES = 128
MAX_BUFFERED_LOGITS = 1 << 24
MAX_MEMORY_BYTES = 1 << 20  # further rows go to a temporary file

type Columns = dict[str, np.ndarray]


class RowWriter:
    """Score predictions against the labels of `images`, and accumulate one row per prediction."""

    def __init__(self, images: Images) -> None:
        self._images, self._mask_scorer = images, MaskScorer(images)
        self._buffer: list[tuple[np.ndarray, Prediction, Columns]] = []
        self._note_dtypes: dict[str, torch.dtype] | None = None
        self._record_file = SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        self._record_dtype = np.dtype([])

    def add_batch(self, indices: np.ndarray, prediction: Prediction, columns: Columns) -> None:
        """Add the `prediction` for the images at `indices`, with `columns` that include `step`."""
        note_dtypes = {name: note.dtype for name, note in prediction.notes.items()}
        if self._note_dtypes is None:
            self._note_dtypes = note_dtypes
        if note_dtypes != self._note_dtypes:
            raise ContractError(
                f"Prediction.notes has the dtypes {note_dtypes}, but the first batch had {self._note_dtypes}. "
                "Yield the same keys and dtypes for every batch."
            )
        self._buffer.append((indices, prediction, columns))
        if (
            prediction.logits.dim() > 2  # the next batch of masks may have another size
            or len(self._buffer) == MAX_BUFFERED_BATCHES
            or len(self._buffer) * prediction.logits.numel() >= MAX_BUFFERED_LOGITS
        ):
            self._flush_buffer()

    def collect_columns(self) -> Columns:
        """Return all rows, as one array per column."""
        if self._buffer:
            self._flush_buffer()
        records = np.empty(self._record_file.tell() // self._record_dtype.itemsize, self._record_dtype)
        self._record_file.seek(0)
        self._record_file.readinto(records.view(np.uint8).data)
        return {
            name: records[name] for name in self._record_dtype.names or ()
        } | self._mask_scorer.get_thumbnail_columns()

    def close(self) -> None:
        """Delete the temporary file."""
        self._record_file.close()

    def _flush_buffer(self) -> None:
        batch_indices, predictions, batch_columns = zip(*self._buffer, strict=True)
        self._buffer = []
        indices = np.concatenate(batch_indices)
        columns = {"sample": self._images.samples[indices]}
        columns |= {name: np.concatenate([batch[name] for batch in batch_columns]) for name in batch_columns[0]}
        logits = torch.cat([prediction.logits for prediction in predictions])
        predicted_labels = torch.cat([prediction.chosen for prediction in predictions])
        is_finite = logits.isfinite().flatten(1).all(1).cpu().numpy()
        if not is_finite.all():  # from a probe, or from the last steps on a GPU
            raise make_non_finite_error(columns["step"][~is_finite][0])
        min_label, max_label = map(int, predicted_labels.aminmax())
        if min_label < 0 or max_label >= logits.shape[1]:
            raise ContractError(
                f"The method yielded labels outside 0 to {logits.shape[1] - 1}: they range from {min_label} to "
                f"{max_label}. Yield class indices."
            )
        if logits.dim() > 2:
            columns |= self._mask_scorer(indices, logits, predicted_labels)
        else:
            labels = torch.from_numpy(self._images.labels[indices])
            columns |= score_classification(logits.cpu(), predicted_labels.cpu(), labels)
        for name in self._note_dtypes or ():
            columns[f"note_{name}"] = torch.cat([prediction.notes[name] for prediction in predictions]).cpu().numpy()
        self._record_dtype = np.dtype([(name, column.dtype) for name, column in columns.items()], align=True)
        self._record_file.write(np.rec.fromarrays(list(columns.values()), self._record_dtype).tobytes())


def score_classification(logits: Tensor, predicted_labels: Tensor, labels: Tensor) -> Columns:
    """Return the per-image score columns for `logits` and `predicted_labels`, given the true `labels`."""
    rows, classes = torch.arange(len(logits)), torch.arange(logits.shape[1])
    log_probabilities = logits.log_softmax(1)
    probabilities = log_probabilities.exp()
    # The predicted label ranks first and ties go to the lower class, so that top-1 equals the accuracy.
    ranking_logits = logits.index_put((rows, predicted_labels), torch.tensor(torch.inf))
    label_logits = ranking_logits[rows, labels, None]
    outranks_label = (ranking_logits > label_logits) | ((ranking_logits == label_logits) & (classes < labels[:, None]))
    scores = {
        "label": labels.int(),
        "prediction": predicted_labels.int(),
        "confidence": probabilities[rows, predicted_labels],
        "label_rank": outranks_label.sum(1).int(),
        "nll": -log_probabilities[rows, labels],
        "brier": (probabilities - (classes == labels[:, None]).float()).square().sum(1),
    }
    return {name: values.numpy() for name, values in scores.items()}
