"""The annotation that declares a hyperparameter's search space for `bench tune`."""

from typing import Any


class Candidates:
    """The values to try for a hyperparameter, as in `Annotated[int, Candidates(1, 5, 20)]`."""

    def __init__(self, *values: Any) -> None:
        self.values = values
