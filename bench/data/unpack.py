"""Unpack an archive without writing outside the destination or exposing partly written files."""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from bench.utils.console import track_progress
from bench.utils.errors import BenchError


def unpack_archive(archive_path: Path, directory: Path) -> None:
    """Add the files of a tar, zip or gzip archive to `directory`, keeping existing files. The caller holds a lock."""
    staging_directory = directory / f".{archive_path.name}.part"
    shutil.rmtree(staging_directory, ignore_errors=True)  # a killed run may have left it
    staging_directory.mkdir()
    try:
        _extract_members(archive_path, staging_directory)
        _merge_directories(staging_directory, directory)
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BenchError(f"Cannot unpack {archive_path}: {error}. Delete it and try again.") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _extract_members(archive_path: Path, directory: Path) -> None:
    # tarfile and zipfile would rewrite some unsafe names, and tarfile would accept some links. Reject them instead.
    def validate_member(name: str, is_link: bool = False) -> None:
        path = PureWindowsPath(name)  # the stricter syntax: both separators, and drive letters
        if is_link or path.anchor or ".." in path.parts or ":" in name:
            raise BenchError(f"Cannot unpack {archive_path}: '{name}' is a link or is outside the archive. Delete it.")

    with track_progress(f"Unpacking {archive_path.name}", archive_path.stat().st_size) as advance:
        if archive_path.suffix == ".zip":
            with zipfile.ZipFile(archive_path) as zip_file:
                for entry in zip_file.infolist():
                    validate_member(entry.filename)
                    zip_file.extract(entry, directory)
                    advance(entry.compress_size)
        elif {".tar", ".tgz"} & set(archive_path.suffixes):
            with tarfile.open(archive_path) as tar_file:
                for member in tar_file:
                    validate_member(member.name, member.issym() or member.islnk())
                    tar_file.extract(member, directory, set_attrs=False, filter="data")
                    advance(member.size)
        else:
            with gzip.open(archive_path) as source, (directory / archive_path.stem).open("wb") as destination:
                shutil.copyfileobj(source, destination)


def _merge_directories(source: Path, target: Path) -> None:
    """Move each file or directory that `target` lacks from `source`, with one atomic rename each."""
    for entry in list(source.iterdir()):
        destination = target / entry.name
        if not destination.exists():
            entry.rename(destination)
        elif entry.is_dir():
            _merge_directories(entry, destination)
