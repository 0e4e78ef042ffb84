"""Read the tensors of a `torch.save` file without importing or running anything that the file names.

`torch.load(weights_only=True)` rejects a file for any unknown object beside the weights, such as a NumPy scalar, and
since 2.16 it rejects the format from before PyTorch 1.6. This reader replaces unknown objects with placeholders.
"""

import pickle
import tarfile
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import torch
from torch import Tensor

from bench.utils.errors import BenchError

ZIP_SIGNATURE = b"PK\x03\x04"
MAGIC_NUMBER, FORMAT_VERSION = 0x1950A86A20F9469CFC6C, 1001
CORRUPT_FILE_HINT = "It may be truncated, or be a web page saved under that name. Download or copy it again."
RESAVE_HINT = "If you trust the file, load it yourself and save only the tensors: torch.save(model.state_dict(), FILE)."


class Placeholder(dict[Any, Any]):
    """An inert substitute for any class, function or instance. It keeps only the items of a dict subclass."""

    def _ignore_call(*_arguments: Any, **_keywords: Any) -> None:
        pass

    def __call__(self, *_arguments: Any) -> Placeholder:
        return self

    __init__ = __setstate__ = append = extend = _ignore_call
    __hash__ = object.__hash__  # type: ignore[assignment]


def _rebuild_tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    return torch.as_strided(storage, shape, strides, storage.storage_offset() + offset)


_STORAGE_DTYPES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
}  # fmt: skip
_ALLOWED_GLOBALS: dict[str, object] = {
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **dict.fromkeys(("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"), _rebuild_tensor),
    **{
        f"torch._utils._rebuild_{name}": lambda tensor, *_: tensor
        for name in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
    },
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
    "collections.OrderedDict": OrderedDict,
}


class _TensorUnpickler(pickle.Unpickler):
    """Unpickle only tensors and containers. Storages are allocated in `storages`, for the caller to fill."""

    def __init__(self, file: IO[bytes], max_bytes: int = 0) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 wrote both text and NumPy's data as byte strings.
        self.storages: dict[str, Tensor] = {}
        self._remaining_bytes = max_bytes

    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED_GLOBALS.get(f"{module}.{name}", Placeholder)

    def persistent_load(self, saved_id: Any) -> Any:
        if not isinstance(saved_id[1], torch.dtype):  # The class of a pickled module, or a storage of another dtype.
            return Placeholder
        _kind, dtype, key, _device, element_count, *views = saved_id
        if key not in self.storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise pickle.UnpicklingError("The storages are larger than the file.")
            self.storages[key] = torch.empty(element_count, dtype=dtype, device="cpu")
        # Before PyTorch 1.0, a storage could be a view of another: (key, offset, element count).
        return self.storages[key].narrow(0, *views[0][1:]) if any(views) else self.storages[key]


def read_torch_file(path: Path) -> Any:
    """Return the object saved in `path`, with its tensors on the CPU and a `Placeholder` for each other instance."""
    try:
        with path.open("rb") as file:
            read_content = _read_zip_format if file.peek().startswith(ZIP_SIGNATURE) else _read_legacy_format
            return read_content(file, path.stat().st_size)
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        if not isinstance(error, OSError) and tarfile.is_tarfile(path):
            raise BenchError(f"{path} is a tar archive, as PyTorch 0.1 wrote them. {RESAVE_HINT}") from error
        raise BenchError(f"Cannot read {path} as PyTorch weights ({error}). {CORRUPT_FILE_HINT}") from error


def _read_zip_format(file: BufferedReader, file_size: int) -> Any:
    """Read an archive with one directory, which contains `data.pkl` and a file `data/KEY` for each storage."""
    with ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise pickle.UnpicklingError("Its byte order is not little-endian.")
        with archive.open(f"{root}/data.pkl") as member:
            unpickler = _TensorUnpickler(member, file_size)
            content = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{root}/data/{key}") as member:
                _fill_storage(storage, member)
    return content


def _read_legacy_format(file: BufferedReader, file_size: int) -> Any:
    """Read five pickles, and then each storage as an 8-byte element count and the little-endian elements.

    The pickles are the magic number, the format version, system information, the saved object and its storage keys.
    """
    if (_TensorUnpickler(file).load(), _TensorUnpickler(file).load()) != (MAGIC_NUMBER, FORMAT_VERSION):
        raise pickle.UnpicklingError("It was not written by torch.save.")
    _TensorUnpickler(file).load()  # The system information is not needed.
    unpickler = _TensorUnpickler(file, file_size)
    content = unpickler.load()
    for key in _TensorUnpickler(file).load():
        storage = unpickler.storages.pop(key)
        if int.from_bytes(file.read(8), "little") != len(storage):
            raise pickle.UnpicklingError(f"The storage {key} has the wrong length.")
        _fill_storage(storage, file)
    if unpickler.storages:
        raise pickle.UnpicklingError(f"It has no data for {len(unpickler.storages)} storages.")
    return content


def _fill_storage(storage: Tensor, file: Any) -> None:
    if file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
        raise pickle.UnpicklingError("A storage is incomplete.")
