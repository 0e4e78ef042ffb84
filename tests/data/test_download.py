import gzip
import hashlib
import io
import json
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from data.samples import make_noise, open_images, read_pixels, save_image, write_cifar_c

from bench.data import transfer
from bench.data.catalog import open_dataset
from bench.data.cifar import CIFAR10, CifarC
from bench.data.download import Archive, DownloadRequired, PendingDownload, ensure_downloaded, forbid_downloads
from bench.data.fine_grained import EDITIONS
from bench.utils.errors import BenchError


def ensure_file(path, archive, directory):
    return ensure_downloaded({path: archive}, directory)[0]


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        """Send `server.body`, or the requested range of it. Each entry of `server.faults` alters one response."""
        self.server.requests.append(self.headers)
        fault = self.server.faults.pop(0) if self.server.faults else {}
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.accepts_ranges else 0
        body = self.server.body[offset:]
        self.send_response(fault.get("status", (206 if body else 416) if offset else self.server.status))
        for name, value in {"Content-Length": len(body), **fault.get("headers", {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: fault.get("byte_count")])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Only tests that use this loopback server may download."""
    monkeypatch.delenv("BENCH_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.requests, server.status, server.faults, server.accepts_ranges = [], 200, [], True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def serve_archive(server, name, body):
    server.body = body
    url = f"http://127.0.0.1:{server.server_port}/{name}"
    return Archive(url, f"md5:{hashlib.md5(body).hexdigest()}", 2_000_000)


def make_tar(files, member_type=tarfile.REGTYPE):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type, member.linkname = len(content), member_type, ".."
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("set.tar", make_tar({"./a": b"new"})),
        ("set.tar.gz", gzip.compress(make_tar({"a": b"new"}))),
        ("set.zip", make_zip({"a": b"new"})),
        ("a.gz", gzip.compress(b"new")),
        ("set.tgz", gzip.compress(make_tar({"a": b"new"}))),
        ("a", b"new"),
    ],
    ids=["tar", "tar.gz", "zip", "gz", "tgz", "plain"],
)
def test_archive_is_announced_and_downloaded_once(server, tmp_path, capsys, name, body):
    archive = serve_archive(server, name, body)
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda _: ensure_file(tmp_path / "a", archive, tmp_path), range(3)))
    assert read_files(tmp_path) == {"a": b"new"}
    assert len(server.requests) == 1
    assert "about 2 MB" in capsys.readouterr().err


@pytest.mark.parametrize("is_downloaded", [False, True])
def test_forbid_downloads_reports_the_archive_and_writes_nothing(server, tmp_path, is_downloaded):
    archive = serve_archive(server, "set.tar", make_tar({"a": b"new"}))
    if is_downloaded:
        (tmp_path / "set.tar").write_bytes(server.body)
    with pytest.raises(DownloadRequired, match=r"dry run.*set\.tar \(about 2 MB\)") as raised, forbid_downloads():
        ensure_file(tmp_path / "a", archive, tmp_path)
    assert raised.value.downloads == (PendingDownload(archive, tmp_path, is_downloaded),)
    assert not server.requests and len(list(tmp_path.iterdir())) == is_downloaded
    assert ensure_file(tmp_path / "a", archive, tmp_path).read_bytes() == b"new"


@pytest.mark.parametrize(
    ("name", "shift", "expected"),
    [
        ("mnist", ("clean", 0), {"t10k-images-idx3-ubyte.gz": 1_648_877, "t10k-labels-idx1-ubyte.gz": 4_542}),
        ("mnist-c", ("fog", 1), {"mnist_c.zip": 246_661_575}),
        ("cifar10", ("fog", 5), {"cifar-10-binary.tar.gz": 170_052_171}),
        ("cifar100-c", ("fog", 5), {"CIFAR-100-C.tar": 2_918_473_216}),
        ("tiny-imagenet", ("clean", 0), {"tiny-imagenet-200.zip": 248_100_043}),
        ("imagenet-c", ("fog", 5), {"weather.tar": 12_797_438_995}),
        ("kather", ("clean", 0), {"Kather_texture_2016_image_tiles_5000.zip": 258_098_431}),
    ],
)
def test_forbid_downloads_lists_the_archives_of_a_dataset(tmp_path, name, shift, expected):
    with pytest.raises(DownloadRequired) as raised, forbid_downloads():
        open_images(name, tmp_path, *shift)
    assert {download.archive.name: download.archive.size for download in raised.value.downloads} == expected
    assert not list(tmp_path.iterdir())


def test_dataset_downloads_on_first_use(server, tmp_path):
    all_pixels = write_cifar_c(tmp_path, ["fog"])
    edition = replace(
        CIFAR10, corrupted_archive=serve_archive(server, "CIFAR-10-C.tar", make_tar(read_files(tmp_path)))
    )
    assert (read_pixels(CifarC(edition, tmp_path / "new").corrupted_images("fog", 5, None)) == all_pixels[16:]).all()


@pytest.mark.parametrize(
    "response",
    [{"body": b"<html>Sign in</html>"}, {"body": b""}, {"status": 404}],
)
def test_bad_response_keeps_nothing_and_explains_the_manual_download(server, tmp_path, response):
    archive = serve_archive(server, "set.tar", make_tar({"set/a": b"new"}))
    vars(server).update(response)
    with pytest.raises(BenchError, match=f"nothing was kept.* Download {archive.url} .* manually"):
        ensure_file(tmp_path / "set/a", archive, tmp_path)
    assert read_files(tmp_path) == {} and not (tmp_path / "set").exists()


@pytest.fixture
def delays(monkeypatch):
    """Record the delays between attempts instead of sleeping."""
    seconds = []
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


CONTENT = bytes(range(256)) * 4096
CHUNK_BYTES = transfer.CHUNK_BYTES


@pytest.mark.parametrize("accepts_ranges", [True, False])
def test_interrupted_download_continues(server, tmp_path, delays, accepts_ranges):
    archive = serve_archive(server, "set.tar", make_tar({"a": CONTENT}))
    interruption_count = transfer.MAX_ATTEMPTS + 1 if accepts_ranges else 2
    server.faults, server.accepts_ranges = [{"byte_count": CHUNK_BYTES}] * interruption_count, accepts_ranges
    ensure_file(tmp_path / "a", archive, tmp_path)
    assert read_files(tmp_path) == {"a": CONTENT}
    offsets = [CHUNK_BYTES * (index + 1 if accepts_ranges else 1) for index in range(interruption_count)]
    assert [headers["Range"] for headers in server.requests] == [None, *(f"bytes={offset}-" for offset in offsets)]
    assert all(headers["User-Agent"].startswith("ttabench/") for headers in server.requests)


@pytest.mark.parametrize(
    "faults",
    [[{"status": 503}] * (transfer.MAX_ATTEMPTS - 1), [{"status": 200, "headers": {"Content-Type": "text/html"}}]],
)
def test_next_command_resumes_a_failed_download(server, tmp_path, delays, faults):
    archive = serve_archive(server, "set.tar", make_tar({"a": CONTENT}))
    server.faults = [{"byte_count": len(CONTENT)}, *faults]
    with pytest.raises(BenchError, match=r"stopped after 1,048,576 bytes.*resume"):
        ensure_file(tmp_path / "a", archive, tmp_path)
    assert ensure_file(tmp_path / "a", archive, tmp_path).read_bytes() == CONTENT
    assert server.requests[-1]["Range"] == f"bytes={len(CONTENT)}-"


def test_partial_file_is_verified_by_the_checksum(server, tmp_path):
    archive, partial_path = serve_archive(server, "set.tar", make_tar({"a": b"new"})), tmp_path / ".set.tar.download"
    partial_path.write_bytes(b"damaged")
    with pytest.raises(BenchError, match="does not match the checksum"):
        ensure_file(tmp_path / "a", archive, tmp_path)
    assert not partial_path.exists()
    partial_path.write_bytes(server.body)
    assert ensure_file(tmp_path / "a", archive, tmp_path).read_bytes() == b"new"


def test_busy_server_is_retried_after_the_delay_that_it_requests(server, tmp_path, delays):
    archive = serve_archive(server, "set.tar", make_tar({"a": b"new"}))
    values = "37", "soon", formatdate(time.time() + 600, usegmt=True)
    server.faults = [{"status": 429, "headers": {"Retry-After": value}} for value in values] + [{"status": 502}]
    assert ensure_file(tmp_path / "a", archive, tmp_path).read_bytes() == b"new"
    assert delays == [37, 2, pytest.approx(600, abs=60), 8]


@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "C:out", "{root}/out"])
@pytest.mark.parametrize(("suffix", "make_archive"), [("tar", make_tar), ("zip", make_zip)])
def test_archive_cannot_write_outside_its_directory(server, tmp_path, name, suffix, make_archive):
    archive = serve_archive(server, f"set.{suffix}", make_archive({"a": b"new", name.format(root=tmp_path): b"new"}))
    with pytest.raises(BenchError, match="outside the archive"):
        ensure_file(tmp_path / "data/a", archive, tmp_path / "data")
    assert list(read_files(tmp_path)) == [f"data/set.{suffix}"]


@pytest.mark.parametrize("member_type", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_links_in_an_archive_are_rejected(server, tmp_path, member_type):
    with pytest.raises(BenchError, match="is a link"):
        ensure_file(tmp_path / "a", serve_archive(server, "set.tar", make_tar({"a": b""}, member_type)), tmp_path)


def test_existing_files_are_kept_and_partial_files_are_removed(server, tmp_path):
    for name in ("set/a", ".set.tar.part/set/half"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("old")
    ensure_file(
        tmp_path / "set/b", serve_archive(server, "set.tar", make_tar({"set/a": b"new", "set/b": b"new"})), tmp_path
    )
    assert read_files(tmp_path) == {"set/a": b"old", "set/b": b"new"}


def test_offline_mode_forbids_downloads_and_accepts_a_manual_copy(server, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_OFFLINE", "1")
    archive = serve_archive(server, "set.tar", make_tar({"a": b"new"}))
    with pytest.raises(BenchError, match=f"BENCH_OFFLINE.*{archive.url}"):
        ensure_file(tmp_path / "a", archive, tmp_path)
    (tmp_path / "set.tar").write_bytes(server.body[:600])
    with pytest.raises(BenchError, match="wrong checksum"):
        ensure_file(tmp_path / "a", archive, tmp_path)
    (tmp_path / "set.tar").write_bytes(server.body)
    ensure_file(tmp_path / "a", archive, tmp_path)
    assert read_files(tmp_path) == {"a": b"new", "set.tar": server.body}
    assert not server.requests


@pytest.mark.parametrize(("corruption", "archive"), [("fog", "weather.tar"), ("speckle_noise", "extra.tar")])
def test_only_the_required_archive_is_requested(tmp_path, corruption, archive):
    with pytest.raises(BenchError, match=f"BENCH_OFFLINE.*/{archive} "):
        open_images("imagenet-c", tmp_path, corruption, 5)


def test_caltech101_unpacks_the_archive_inside_its_archive(server, tmp_path, monkeypatch):
    image = save_image(tmp_path / "image.png", make_noise(8, 8, 3)).read_bytes()
    inner_archive = gzip.compress(make_tar({"101_ObjectCategories/Faces/1.jpg": image}))
    edition, rows = EDITIONS["caltech101"], [["Faces/1.jpg", 1, "face"], ["ant/1.jpg", 0, "ant"]]
    archive = serve_archive(
        server, "caltech-101.zip", make_zip({"caltech-101/101_ObjectCategories.tar.gz": inner_archive})
    )
    archive, archive_body = replace(archive, inner_archive=edition.image_source.inner_archive), server.body
    split_file = serve_archive(server, edition.split_file.name, json.dumps({"train": [], "test": rows}).encode())
    monkeypatch.setitem(EDITIONS, "caltech101", replace(edition, image_source=archive, split_file=split_file))
    assert open_dataset("caltech101", tmp_path).metadata.classes == ("ant", "face")
    server.body = archive_body
    assert open_images("caltech101", tmp_path).labels.tolist() == [1]
    assert len(server.requests) == 2
    assert read_files(tmp_path / "caltech-101").keys() == {split_file.name, "101_ObjectCategories/Faces/1.jpg"}
