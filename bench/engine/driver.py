"""Step a method through its stream, and enforce the method contract."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.api.prediction import Prediction
from bench.api.stream import Batch, Stream
from bench.engine.logit_checks import LogitChecks
from bench.models.model import Model
from bench.runtime.global_state import GlobalStateGuard
from bench.utils.errors import ContractError

_EXHAUSTED = object()


class Driver:
    """One instance of a method, with its own global state.

    Args:
        adapt: The method's generator function, with its hyperparameters bound.
        model: The model that the method may modify.
        stream: The stream that the method reads.
        seed: The seed of the method's global random generators.
        checks: The checks that all instances of a cell share.
    """

    def __init__(
        self,
        adapt: Callable[[Model, Stream], Any],
        model: Model,
        stream: Stream,
        seed: int,
        checks: LogitChecks | None = None,
    ) -> None:
        self._checks = checks or LogitChecks()
        self._adapt, self._model, self._stream, self._channel = adapt, model, stream, stream.channel
        self._state_guard = GlobalStateGuard(seed, model.mean.device)
        self._predictions: Iterator[Any] | None = None

    @property
    def model(self) -> Model:
        """The adapted model: `stream.probe` if that is a model, such as a teacher, and else the method's argument."""
        return self._stream.probe if isinstance(self._stream.probe, Model) else self._model

    def step(self, batch: Batch) -> Prediction:
        """Send `batch` to the method, and return a validated copy of its prediction."""
        self._channel.pending_batch = batch
        output = self._resume_method()
        if output is _EXHAUSTED:
            raise ContractError(
                f"The method yielded too few predictions: it stopped after {batch.start:,} images. "
                "Yield once for every batch of the stream."
            )
        try:
            return self._validate_output(output, batch)
        except ContractError as error:
            # Raising the error at the `yield` adds the method's frame to its traceback, for messages and --pdb.
            if isinstance(self._predictions, Generator):
                with self._state_guard.activate(), suppress(Exception):
                    self._predictions.throw(error)
            raise

    def _validate_output(self, output: Any, batch: Batch) -> Prediction:
        if self._channel.pending_batch is not None:
            raise ContractError("The method yielded without taking a batch. Yield exactly once for each batch.")
        mask_shape = batch.images.shape[2:] if self._stream.task == "segmentation" else ()
        prediction = _validate_prediction(output, len(batch.ids), self._stream.classes, mask_shape, batch.images.device)
        self._checks.check_finite(prediction.logits, batch.step)
        if batch.epoch == self._stream.epochs:
            self._checks.check_not_probabilities(prediction.logits)
        return prediction

    def finish(self) -> None:
        """End the stream, and let the method return."""
        self._channel.is_closed = True
        if self._resume_method() is not _EXHAUSTED:
            raise ContractError("The method yielded after the stream's end. Yield exactly once for each batch.")

    def probe(self, images: Tensor) -> Tensor:
        """Return the adapted model's logits for `images`, without changing the method's state."""
        with GlobalStateGuard(0, images.device).activate(), torch.no_grad():
            images = self._stream.transform(images) if self._stream.transform else images
            return (self._stream.probe or deepcopy(self._model))(images)

    def close(self) -> None:
        """Let an unfinished method exit its `with` blocks in its own global state, not in the next cell's."""
        # An error in that cleanup must not hide the failure or the KeyboardInterrupt that ended the cell.
        with self._state_guard.activate(), suppress(Exception):
            getattr(self._predictions, "close", lambda: None)()
        torch.clear_autocast_cache()

    def _resume_method(self) -> Any:
        with self._state_guard.activate():
            if self._predictions is None:
                predictions = self._adapt(self._model, self._stream)
                if not isinstance(predictions, Iterator):
                    raise ContractError(
                        f"The method must be a generator, but it returned {type(predictions).__name__}. "
                        "Use `yield` for each prediction, not `return`."
                    )
                self._predictions = predictions
            output = next(self._predictions, _EXHAUSTED)
        self._channel.raise_on_read_ahead()  # even if the method caught the error
        return output


def _validate_prediction(
    output: Any, image_count: int, class_count: int, mask_shape: tuple[int, ...], device: torch.device
) -> Prediction:
    """Check the types and shapes of a method's `output`, and return a detached copy on `device`."""

    def copy_tensor(description: str, value: Any, expected_shape: tuple[int, ...]) -> Tensor:
        if not isinstance(value, Tensor | np.ndarray):
            raise ContractError(f"The method yielded {type(value).__name__} as {description}. Yield a tensor.")
        if (shape := tuple(value.shape)) != expected_shape:
            raise ContractError(f"The method yielded {description} of shape {shape}; yield {expected_shape}.")
        tensor = torch.as_tensor(value).detach()
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else torch.long, copy=True)

    def copy_note(name: str, note: Any) -> Tensor:
        if isinstance(note, Real | np.bool_):  # always a float, because a first value of 0 does not promise integers
            note = torch.full((), float(note), device=device)
        if isinstance(note, Tensor | np.ndarray) and note.ndim == 0:
            note = torch.as_tensor(note).expand(image_count)
        return copy_tensor(f"the note '{name}'", note, (image_count,))

    prediction = output if isinstance(output, Prediction) else Prediction(output)
    logits = copy_tensor("logits", prediction.logits, (image_count, class_count, *mask_shape)).float()
    labels = None if prediction.labels is None else copy_tensor("labels", prediction.labels, (image_count, *mask_shape))
    if labels is not None and labels.is_floating_point():
        raise ContractError("The method yielded floating-point labels. Yield class indices as integers.")
    return Prediction(logits, labels, {name: copy_note(name, note) for name, note in prediction.notes.items()})
