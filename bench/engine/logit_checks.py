"""Reject logits that cannot be scored, without making the host wait for a GPU on every step."""

from collections import deque

import torch
from torch import Tensor

from bench.utils.errors import ContractError

PROBABILITY_SUM_TOLERANCE = 0.01  # A softmax in bf16 is off by up to 0.004.
MIN_PROBABILITY_VALUES = 32  # A few logits may be non-negative and sum to 1 by chance.
CUDA_LAG_STEPS = 3


def make_non_finite_error(step: int) -> ContractError:
    """Return the error for NaN or infinite logits at `step`."""
    return ContractError(
        f"The method yielded non-finite logits (NaN or infinity) at step {step}. "
        "Lower the learning rate, or clamp before taking a logarithm."
    )


class LogitChecks:
    """The checks of one cell. All instances of its method share them, because each may receive only one image."""

    def __init__(self) -> None:
        self._batch_count = self._suspect_value_count = 0
        self._pending_flags = deque[tuple[int, Tensor, torch.cuda.Event]]()

    def check_finite(self, logits: Tensor, step: int) -> None:
        """Raise `ContractError` if `logits` are not finite. On CUDA, check those of `CUDA_LAG_STEPS` calls ago."""
        is_finite = logits.isfinite().all()
        if logits.device.type == "cuda":
            host_flag = is_finite.to("cpu", non_blocking=True)
            self._pending_flags.append((step, host_flag, torch.cuda.current_stream(logits.device).record_event()))
            if len(self._pending_flags) <= CUDA_LAG_STEPS:
                return
            step, is_finite, copy_event = self._pending_flags.popleft()
            copy_event.synchronize()
        if not is_finite:
            raise make_non_finite_error(step)

    def check_not_probabilities(self, logits: Tensor) -> None:
        """Raise `ContractError` if `logits` completes a run of batches that contain only probability vectors.

        Their second softmax would falsify the calibration metrics. Reading a batch blocks the host, so only batches
        1, 2, 4, 8 and so on are read, and those after a suspect one.
        """
        self._batch_count += 1
        if self._batch_count.bit_count() > 1 and not self._suspect_value_count:
            return
        if not ((logits.amin(1) >= 0) & ((logits.sum(1) - 1).abs() < PROBABILITY_SUM_TOLERANCE)).all():
            self._suspect_value_count = 0
            return
        self._suspect_value_count += logits[:, 1:].numel()  # The sum determines one value per vector.
        if self._suspect_value_count >= MIN_PROBABILITY_VALUES:
            raise ContractError(
                "The method yielded probabilities instead of logits: each image's values are non-negative and sum "
                "to 1, so the calibration metrics would be wrong. Yield probabilities.clamp(min=1e-12).log()."
            )
