import numpy as np
import pytest
from click.testing import CliRunner
from corruptions.conftest import fresh_cache_and_registry  # noqa: F401
from PIL import Image

from bench.cli import main
from bench.corruptions import frost
from bench.data.base import Preprocess
from bench.data.catalog import open_dataset
from bench.diagnostics.image_grid import GAP


@pytest.fixture(autouse=True)
def photo_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 96, 3), np.uint8)).save("photo.png")


def invoke_show(*arguments):
    return CliRunner().invoke(main, ["show", *arguments], catch_exceptions=False)


def read_last_tile(height, width):
    """Return the bottom-right tile. The grid must be wider than its title."""
    return np.asarray(Image.open("corruptions.png"))[-height - GAP : -GAP, -width - GAP : -GAP]


def test_dataset_image_has_the_pixels_of_a_run(tmp_path):
    assert invoke_show("--index", "3", "--seed", "2", "--corruptions", "fog,shot_noise").exit_code == 0
    images = open_dataset("mnist-demo", tmp_path).test_images(
        "shot_noise", 5, seed=2, limit=10, preprocess=Preprocess(channels=1)
    )
    assert np.array_equal(read_last_tile(112, 112)[::4, ::4, :1], images.read(np.array([3]))[0])


def test_released_files_are_drawn_unchanged(tmp_path):
    (tmp_path / "CIFAR-10-C").mkdir()
    np.save("CIFAR-10-C/labels.npy", np.arange(50_000) % 10)
    pixels = np.lib.format.open_memmap("CIFAR-10-C/fog.npy", "w+", np.uint8, (50_000, 32, 32, 3))
    pixels[40_002] = (10, 20, 30)
    pixels.flush()
    assert invoke_show("--dataset=cifar10-c", "--index=2", "--corruptions=fog", "--data-dir=.").exit_code == 0
    assert (read_last_tile(96, 96) == (10, 20, 30)).all()


def test_file_is_drawn_under_a_plugin_corruption(tmp_path):
    (tmp_path / "mine.py").write_text("import bench\nbench.corruption('negative')(lambda x, s, rng: 1 - x)")
    assert invoke_show("photo.png", "--plugin", "mine.py").exit_code == 0
    assert np.array_equal(read_last_tile(40, 96), 255 - np.asarray(Image.open("photo.png")))


def test_large_image_is_downscaled():
    Image.new("L", (3000, 2000)).save("large.jpg")
    assert invoke_show("large.jpg", "--corruptions", "contrast").exit_code == 0
    assert Image.open("corruptions.png").width < 2000


def test_frost_without_its_photographs_is_skipped_unless_requested(monkeypatch):
    monkeypatch.setattr(frost, "find_spec", lambda _name: None)
    result = invoke_show("photo.png", "--severities", "1")
    assert result.exit_code == 0 and "Skipped: The corruption 'frost'" in result.output
    assert invoke_show("photo.png", "--corruptions", "weather").exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.png"], "Cannot read absent.png"),
        ([__file__], "not an image"),
        (["photo.png", "--out", "./photo.png"], "would overwrite"),
        (["photo.png", "--out", "grid.pdf"], "end in .png"),
        (["photo.png", "--dataset", "mnist"], "not both"),
        (["photo.png", "--corruptions", "fogg"], "Did you mean 'fog'"),
        (["photo.png", "--severities", "6"], "severities 1 to 5, not 6"),
        (["photo.png", "--severities", "0,1"], "severities 1 to 5, not 0"),
        (["--index", "99999"], "has no image 99999"),
    ],
)
def test_invalid_input_is_rejected_and_nothing_is_written(arguments, message, tmp_path):
    original_bytes = (tmp_path / "photo.png").read_bytes()
    result = invoke_show(*arguments)
    assert result.exit_code == 1 and message in result.output
    assert [file.read_bytes() for file in tmp_path.glob("*.p??")] == [original_bytes]
