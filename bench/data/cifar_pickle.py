"""Read CIFAR's pickled layout, which torchvision downloads, without calling anything that a pickle names."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from bench.data.arrays import make_damaged_file_error
from bench.data.digest_cache import get_file_hash
from bench.hashing.code import hash_code
from bench.utils.files import get_cache_directory, hash_json, write_file

_NUMPY_CONSTRUCTORS = {"_reconstruct", "_frombuffer", "ndarray", "dtype"}


class _ArrayPlaceholder:
    """A replacement for NumPy's constructors that only records its arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_array(self) -> np.ndarray:
        if hasattr(self, "state"):
            _, shape, _, is_fortran, buffer = self.state
        else:  # pickle protocol 5
            buffer, _, shape, order = self.arguments
            is_fortran = order == "F"
        return np.frombuffer(buffer, np.uint8).reshape(shape, order="F" if is_fortran else "C")


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_CONSTRUCTORS:
            return _ArrayPlaceholder
        if (module, name) == ("_codecs", "encode"):  # Python 3 pickles bytes this way in protocol 2
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it calls {module}.{name}, which is refused")


def convert_to_binary(pickle_path: Path, label_keys: tuple[str, ...]) -> Path:
    """Cache a pickled batch in CIFAR's binary layout, which can be memory-mapped.

    Args:
        pickle_path: The pickled batch.
        label_keys: The batch's keys that become the label bytes of each record, in order.

    Returns:
        The path of the cached copy.
    """
    key = hash_json([get_file_hash(pickle_path), label_keys, hash_code(_load_records)])
    binary_path = get_cache_directory() / "converted" / f"cifar-{key}.bin"
    if not binary_path.exists():
        write_file(binary_path, _load_records(pickle_path, label_keys).tobytes())
    return binary_path


def _load_records(path: Path, label_keys: tuple[str, ...]) -> np.ndarray:
    try:
        with path.open("rb") as file:
            raw_batch = _RestrictedUnpickler(file, encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in raw_batch.items()}
        pixels = batch["data"].to_array().reshape(-1, 3 * 32 * 32)
        # Only the last label is used, so a copy without CIFAR-100's coarse labels is valid.
        labels = batch[label_keys[-1]]
        return np.column_stack([*(np.array(batch.get(key, labels), np.uint8) for key in label_keys), pixels])
    except Exception as error:  # a damaged pickle can raise any exception
        raise make_damaged_file_error(path, error) from error
