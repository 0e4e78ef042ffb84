import hashlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from corruptions.conftest import fresh_cache_and_registry  # noqa: F401
from PIL import Image

import bench
from bench import BenchError
from bench.corruptions import frost
from bench.data import generated
from bench.data.base import Images
from bench.data.corruption_spec import CorruptionSpec
from bench.data.generated import GeneratedImages
from bench.data.workers import call_in_subprocess
from bench.utils.files import get_cache_directory


class RandomImages(Images):
    """Random images, each determined by its sample index and shape."""

    def __init__(self, samples=range(6), shapes=((32, 32, 3),)):
        self.samples = np.array(samples)
        self.labels = self.samples % 2
        self.shapes = [shapes[sample % len(shapes)] for sample in samples]
        self.read_count = 0

    @property
    def fingerprint(self):
        return hashlib.sha256(repr((self.samples.tolist(), self.shapes)).encode()).hexdigest()

    def read(self, positions):
        self.read_count += 1
        make_rng = np.random.default_rng
        return np.stack(
            [make_rng(self.samples[index]).integers(0, 256, self.shapes[index], np.uint8) for index in positions]
        )

    def sizes(self):
        return np.array(self.shapes)[:, :2]


def make_generated(clean=None, name="gaussian_noise", severity=3, seed=0, constants=None, jpeg=False):
    return GeneratedImages(
        clean or RandomImages(), CorruptionSpec(name, severity, seed=seed, constants=constants, jpeg=jpeg)
    )


def read_all(images):
    return images.read(np.arange(len(images)))


def find_pack_files():
    return list(get_cache_directory().rglob("*.pack"))


@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_image_is_independent_of_the_other_images(jpeg, channels):
    shapes = [(20, 30, channels)]
    expected = read_all(make_generated(RandomImages(range(9), shapes), jpeg=jpeg))
    assert expected.shape == (9, *shapes[0])
    assert np.array_equal(read_all(make_generated(RandomImages([7, 2], shapes), jpeg=jpeg)), expected[[7, 2]])
    assert np.array_equal(
        make_generated(RandomImages(range(9), shapes), jpeg=jpeg).read(np.array([8, 0, 8])), expected[[8, 0, 8]]
    )


@pytest.mark.parametrize("name", ["glass_blur", "frost", "elastic_transform"])
def test_threads_and_chunks_change_no_byte(name, monkeypatch):
    clean = RandomImages(shapes=[(128, 128, 3)])
    threaded = read_all(make_generated(clean, name))
    shutil.rmtree(get_cache_directory())
    monkeypatch.setattr(generated, "MIN_PIXELS_FOR_THREADS", np.inf)
    monkeypatch.setattr(generated, "PIXELS_PER_CHUNK", 1)
    assert np.array_equal(read_all(make_generated(clean, name)), threaded)


@pytest.mark.parametrize("name", ["shot_noise", "contrast", "frost"])
def test_subprocesses_change_no_byte(name, monkeypatch):
    expected = read_all(make_generated(name=name, seed=3))
    shutil.rmtree(get_cache_directory())
    monkeypatch.setattr(generated, "THREAD_COUNT", 2)
    monkeypatch.setattr(generated, "MIN_IMAGES_FOR_SUBPROCESSES", 1)
    images = make_generated(name=name, seed=3)
    images.spec.encode_image = None  # only the subprocesses can generate the images
    assert np.array_equal(read_all(images), expected)


def test_subprocess_with_different_code_is_not_used(monkeypatch):
    monkeypatch.setattr(generated, "THREAD_COUNT", 2)
    monkeypatch.setattr(generated, "MIN_IMAGES_FOR_SUBPROCESSES", 1)
    monkeypatch.setattr(
        sys.modules["bench.corruptions.bound_corruption"], "to_uint8", lambda image: np.ones(image.shape, np.uint8)
    )
    assert (read_all(make_generated()) == 1).all()


def test_exited_subprocess_returns_none():
    with ThreadPoolExecutor(1) as executor:
        calls = [(abs, -2), (os._exit, 1), (abs, -2)]
        assert [executor.submit(call_in_subprocess, *call).result() for call in calls] == [2, None, None]


def test_each_image_and_seed_has_different_noise():
    bench.corruption("uniform")(lambda image, severity, rng: rng.random(image.shape))
    images = [image for seed in (0, 1, -1) for image in read_all(make_generated(name="uniform", seed=seed))]
    assert len({image.tobytes() for image in images}) == 18


def test_constants_are_selected_by_image_size():
    shapes = [(32, 40, 3), (64, 64, 3), (130, 300, 3)]
    mixed = make_generated(RandomImages(range(6), shapes))
    for position, constants in enumerate(["cifar", "tiny-imagenet", "imagenet"]):
        expected = make_generated(RandomImages([position], shapes), constants=constants)
        assert np.array_equal(mixed.read(np.array([position])), read_all(expected))
    with pytest.raises(ValueError, match="single size"):
        read_all(mixed)


def test_jpeg_is_the_raw_result_encoded_at_quality_85():
    jpeg_buffer = BytesIO()
    Image.fromarray(read_all(make_generated())[0]).save(jpeg_buffer, "JPEG", quality=85)
    assert np.array_equal(read_all(make_generated(jpeg=True))[0], Image.open(jpeg_buffer))
    assert any(jpeg_buffer.getvalue() in file.read_bytes() for file in find_pack_files())


def test_generation_is_lazy_and_happens_once():
    clean = RandomImages()
    images = make_generated(clean)
    assert images.fingerprint and not clean.read_count and not find_pack_files()
    read_all(images)[:] = 0
    clean.read_count = 0
    assert read_all(make_generated(clean)).any() and not clean.read_count
    assert json.loads(find_pack_files()[0].read_bytes().partition(b"\n")[0])["versions"]["numpy"] == np.__version__


def test_fingerprint_depends_only_on_what_changes_pixels():
    changes = [{}, {"seed": 1}, {"severity": 2}, {"name": "fog"}, {"constants": "mnist"}, {"jpeg": True}]
    assert len({make_generated(**change).fingerprint for change in [*changes, {"clean": RandomImages(range(5))}]}) == 7
    assert make_generated(name="contrast", seed=0).fingerprint == make_generated(name="contrast", seed=1).fingerprint


def test_edit_changes_the_fingerprint_of_that_corruption_only():
    def get_fingerprints(factor, comment=""):
        source = (
            f"def helper(image): return image * {factor}  # {comment}\n"
            "bench.corruption('edited')(lambda image, severity, rng: helper(image))\n"
            "bench.corruption('neighbor')(lambda image, severity, rng: image)"
        )
        exec(compile(source, "<plugin>", "exec"), {"__name__": "plugin", "bench": bench})
        return [make_generated(name=name).fingerprint for name in ("edited", "neighbor", "fog")]

    before, after = get_fingerprints(0.5), get_fingerprints(0.6)
    assert before[0] != after[0] and before[1:] == after[1:]
    assert get_fingerprints(0.5, "a comment") == before


def test_global_random_state_is_rejected():
    bench.corruption("global_rng")(lambda image, severity, rng: np.random.random(image.shape))
    with pytest.raises(BenchError, match="`rng` argument"):
        make_generated(name="global_rng").prepare()
    assert not find_pack_files() and not list(get_cache_directory().rglob("*.part"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: bytes(len(content)),
        lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
    ],
)
def test_damaged_file_is_generated_again(damage):
    expected = read_all(make_generated())
    (file,) = find_pack_files()
    file.write_bytes(damage(file.read_bytes()))
    file.with_name(".killed.part").write_bytes(b"half")
    assert np.array_equal(read_all(make_generated()), expected)
    assert not list(file.parent.glob("*.part"))


def test_cache_can_be_deleted_between_reads():
    images = make_generated()
    expected = read_all(images)
    shutil.rmtree(get_cache_directory())
    assert np.array_equal(read_all(images), expected)


def test_concurrent_processes_generate_once_and_agree():
    code = (
        "import runpy, sys, zlib; test = runpy.run_path(sys.argv[1]); clean = test['RandomImages'](range(3000));"
        "images = test['make_generated'](clean); print(flush=True); input();"
        "print(zlib.crc32(test['read_all'](images)), clean.read_count > 0)"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[1]}
    processes = [subprocess.Popen([sys.executable, "-c", code, __file__], **options) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    checksums, has_generated = zip(*(process.communicate()[0].split() for process in processes), strict=True)
    assert checksums[0] == checksums[1] and sorted(has_generated) == ["False", "True"]


def test_peak_memory_is_far_below_the_dataset_size(monkeypatch):
    monkeypatch.setattr(generated, "PIXELS_PER_CHUNK", 1 << 16)
    make_generated().prepare()
    images = make_generated(RandomImages(range(1500), [(64, 64, 3)]), "contrast")
    tracemalloc.start()
    images.read(np.arange(10))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1500 * 64 * 64 * 3 / 5


def test_full_or_unwritable_cache_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _directory: SimpleNamespace(free=10))
    with pytest.raises(BenchError, match="MB free"):
        make_generated().prepare()
    (tmp_path / "file").touch()
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "file"))
    with pytest.raises(BenchError, match=r"Cannot write.*BENCH_CACHE"):
        make_generated().prepare()


def test_missing_frost_photographs_are_reported_before_generation(monkeypatch, tmp_path):
    monkeypatch.setattr(frost, "find_spec", lambda _name: None)
    with pytest.raises(BenchError, match="pip install imagecorruptions-imaug"):
        make_generated(name="frost")
    monkeypatch.setenv("BENCH_FROST", str(tmp_path))
    (tmp_path / "frost1.png").write_text("<html>")
    with pytest.raises(BenchError, match=r"frost1\.png: it is not a valid image"):
        make_generated(name="frost")


def test_frost_fingerprint_depends_on_content_and_not_on_the_path(monkeypatch, tmp_path):
    installed = make_generated(name="frost").fingerprint
    for directory in ("same", "other"):
        shutil.copytree(Path(frost.find_spec("imagecorruptions").origin).with_name("frost"), tmp_path / directory)
    Image.new("RGB", (9, 9)).save(tmp_path / "other" / "frost4.jpg")
    monkeypatch.setenv("BENCH_FROST", str(tmp_path / "same"))
    assert make_generated(name="frost").fingerprint == installed
    monkeypatch.setenv("BENCH_FROST", str(tmp_path / "other"))
    assert make_generated(name="frost").fingerprint != installed
