"""Download a dataset's archive on first use."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bench.data.unpack import unpack_archive
from bench.utils.console import print_status
from bench.utils.errors import BenchError, MissingData
from bench.utils.files import lock_file

_downloads_forbidden = ContextVar("downloads_forbidden", default=False)


@dataclass(frozen=True)
class Archive:
    """A downloadable file.

    Attributes:
        url: The download address. Its last component is the file name.
        checksum: "md5:HEX" or "sha256:HEX".
        size: The size in bytes, or None if it is not known.
        inner_archive: The path of an archive inside this one that is also unpacked, or "".
    """

    url: str
    checksum: str
    size: int | None
    inner_archive: str = ""

    @classmethod
    def from_zenodo(cls, record_id: int, name: str, checksum: str, size: int | None) -> Self:
        """Describe the file `name` of the Zenodo record `record_id`."""
        return cls(f"https://zenodo.org/records/{record_id}/files/{name}", checksum, size)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def size_text(self) -> str:
        if self.size is None:
            return "size unknown"
        return f"about {self.size / 1e9:.1f} GB" if self.size >= 1e9 else f"about {self.size / 1e6:.3g} MB"


@dataclass(frozen=True)
class PendingDownload:
    """An archive that a real run would unpack into `directory`. `str()` gives a line for the user.

    Attributes:
        archive: The file's `name`, `url` and `size`.
        directory: The destination directory.
        is_downloaded: Whether the archive is already in `directory`, so that it only needs unpacking.
    """

    archive: Archive
    directory: Path
    is_downloaded: bool

    def __str__(self) -> str:
        archive = self.archive
        action = f"unpack {archive.name}" if self.is_downloaded else f"download {archive.url}"
        return f"{action} ({archive.size_text}) into {self.directory}"


class DownloadRequired(BenchError):
    """Data is missing under `forbid_downloads`. `downloads` lists the archives that contain it."""

    def __init__(self, downloads: Sequence[PendingDownload]) -> None:
        super().__init__(downloads)
        self.downloads = tuple(downloads)

    def __str__(self) -> str:
        return (
            f"Data is missing, and a dry run downloads nothing. Without --dry-run, the command would "
            f"{', and '.join(map(str, self.downloads))}. If the data is in another directory, set --data-dir."
        )


@contextmanager
def forbid_downloads(enabled: bool = True) -> Iterator[None]:
    """Raise `DownloadRequired` in this thread instead of downloading or unpacking, if `enabled` is true."""
    token = _downloads_forbidden.set(enabled or _downloads_forbidden.get())
    try:
        yield
    finally:
        _downloads_forbidden.reset(token)


def are_downloads_forbidden() -> bool:
    """Return whether the caller runs under `forbid_downloads`."""
    return _downloads_forbidden.get()


def ensure_downloaded(archives: Mapping[Path, Archive], directory: Path) -> list[Path]:
    """Download and unpack the archives of the paths that do not exist yet.

    Args:
        archives: Each required path, with the archive that contains it or the plain file that it is.
        directory: The directory into which the archives are unpacked.

    Returns:
        The required paths, in order.

    Raises:
        DownloadRequired: A path is missing under `forbid_downloads`.
        BenchError: A path is missing, and its archive cannot be downloaded, verified or unpacked.
    """
    missing = {path: archive for path, archive in archives.items() if not path.exists()}
    if missing and _downloads_forbidden.get():
        unique = dict.fromkeys(missing.values())
        pending = [PendingDownload(archive, directory, (directory / archive.name).exists()) for archive in unique]
        raise DownloadRequired(pending)
    for path, archive in missing.items():
        try:
            with lock_file(directory / f".{archive.name}.lock", f"another run to download {archive.name}"):
                if not path.exists():  # another run may have unpacked it while this one waited
                    _install_archive(archive, directory, path)
        except OSError as error:
            raise BenchError(
                f"Cannot write {archive.name} to {directory}: {error.strerror or error}. "
                "Free some space, or set --data-dir to a writable directory."
            ) from error
    return list(archives)


def _install_archive(archive: Archive, directory: Path, required_path: Path) -> None:
    archive_path = directory / archive.name
    remedy = f"Download {archive.url} ({archive.size_text}) manually into {directory}, then repeat the command."
    is_user_copy = archive_path.exists()
    if is_user_copy:
        if (checksum := _compute_checksum(archive, archive_path)) != archive.checksum:
            raise BenchError(
                f"{archive_path} has the wrong checksum ({checksum}, expected {archive.checksum}): "
                f"it is truncated or is a different file. Delete it. {remedy}"
            )
    elif os.environ.get("BENCH_OFFLINE", "") not in ("", "0"):
        raise MissingData(
            f"{required_path} is missing, and BENCH_OFFLINE forbids downloads. {remedy} "
            "If the data is in another directory, set --data-dir."
        )
    else:
        _download_archive(archive, directory, remedy)
    if archive_path == required_path:  # a plain file
        return
    print_status(f"Unpacking {archive_path}")
    unpack_archive(archive_path, directory)
    if archive.inner_archive:
        unpack_archive(directory / archive.inner_archive, directory)
        (directory / archive.inner_archive).unlink()
    if not is_user_copy:
        archive_path.unlink()
    if not required_path.exists():
        raise BenchError(
            f"{archive.name} was unpacked into {directory}, but {required_path} is still missing. Move it there."
        )


def _compute_checksum(archive: Archive, path: Path) -> str:
    """Return the checksum of the file at `path` in the format of `archive.checksum`."""
    algorithm = archive.checksum.partition(":")[0]
    with path.open("rb") as file:
        return f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"


def _download_archive(archive: Archive, directory: Path, remedy: str) -> None:
    from requests import RequestException

    from bench.data.transfer import download_url

    print_status(f"Downloading {archive.url} ({archive.size_text}) to {directory}")
    partial_path = directory / f".{archive.name}.download"
    try:
        download_url(archive.url, partial_path)
    except RequestException as error:
        if size := partial_path.stat().st_size:
            raise BenchError(
                f"The download of {archive.name} stopped after {size:,} bytes: {error}. Repeat the command to resume."
            ) from error
        partial_path.unlink()
        raise BenchError(f"The download of {archive.name} failed, and nothing was kept: {error}. {remedy}") from error
    if _compute_checksum(archive, partial_path) != archive.checksum:
        partial_path.unlink()
        raise BenchError(
            f"The download of {archive.name} does not match the checksum {archive.checksum}, and nothing was kept: "
            f"the server sent a truncated file or a web page. {remedy}"
        )
    partial_path.rename(directory / archive.name)
