"""Download one URL over HTTP, resuming after interruptions and retrying when the server is busy."""

import time
from contextlib import suppress
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from bench.utils.console import format_duration, print_status, track_progress

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 1 << 16
MAX_ATTEMPTS = 6  # consecutive attempts that do not extend the file
RETRY_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def download_url(url: str, path: Path) -> None:
    """Download `url` to `path`, continuing after the bytes that `path` already has.

    Raises:
        requests.RequestException: The failure is permanent, or `MAX_ATTEMPTS` attempts made no progress.
    """
    path.touch()
    max_size, failure_count = path.stat().st_size, 0
    while True:
        try:
            return _download_remainder(url, path)
        except requests.RequestException as error:
            if (size := path.stat().st_size) > max_size:
                max_size, failure_count = size, 0
            failure_count += 1
            response = error.response
            is_permanent = response is not None and response.status_code not in RETRY_STATUS_CODES
            if is_permanent or failure_count == MAX_ATTEMPTS:
                raise
            delay_seconds = 2.0 ** (failure_count - 1)
            if response is not None:
                with suppress(InvalidHeader):
                    delay_seconds = Retry().get_retry_after(response.raw) or delay_seconds
            print_status(f"The download was interrupted: {error}. Retrying in {format_duration(delay_seconds)}.")
            time.sleep(delay_seconds)


def _download_remainder(url: str, path: Path) -> None:
    offset = path.stat().st_size
    # Zenodo blocks the default User-Agent of requests. A content encoding would change the byte offsets.
    headers = {"User-Agent": f"ttabench/{version('ttabench')}", "Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # no bytes remain, and the caller verifies the checksum
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):  # must not replace a partial download
            raise requests.HTTPError("the server sent a web page instead of the file", response=response)
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # the server ignores Range
            offset = 0
        total_size = offset + int(response.headers.get("Content-Length", 0))
        with (
            path.open("ab" if offset else "wb") as file,
            track_progress(url.rpartition("/")[2], total_size, offset) as advance,
        ):
            for chunk in response.iter_content(CHUNK_BYTES):
                advance(file.write(chunk))
