"""End-to-end tests of datasets and models through `bench run`."""

import re

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from data.samples import TENCH, save_image, write_cifar_c, write_classes
from forking import ForkedProcess
from workspace import format_flags

import bench
from bench.cli import main
from bench.corruptions import BENCHMARK

NETWORKS = """
import timm, torch
from torch import nn

class Spy(nn.Module):
    input_size, input_crop = 224, 0.875
    def forward(self, images):
        torch.save(images, "seen.pt")
        return images.new_zeros(len(images), 1000)

def make_spy():
    return Spy()

def make_small():
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 10))

def make_swin():
    return timm.models.SwinTransformer(
        img_size=32, patch_size=2, window_size=4, embed_dim=8, depths=(2, 2), num_heads=(2, 2), num_classes=10
    )

def make_convnext():
    return timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), num_classes=10)
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(NETWORKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCH_DATA", str(tmp_path))


def run_command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_imagenet_c_pixels_reach_the_model_unchanged(tmp_path):
    checkerboard = (np.indices((224, 224)).sum(0) % 2 * 255).astype(np.uint8)
    save_image(tmp_path / f"ImageNet-C/fog/5/{TENCH}/a.JPEG", checkerboard, format="PNG")
    bench.run(methods="natural", datasets="imagenet-c", models="nets.py:make_spy", corruptions="fog", severities=5)
    assert torch.equal(
        torch.load("seen.pt", map_location="cpu"), torch.tensor(checkerboard / 255).float().expand(1, 3, -1, -1)
    )


def test_class_directories_are_shuffled_and_the_caption_states_n(tmp_path):
    write_classes(tmp_path / "mine", [f"class{label}" for label in range(10)], per_class=4, image_size=32)
    rows = bench.run(methods="natural", datasets="folder:mine", models="nets.py:make_small").sort_values("step")
    assert sorted(rows["sample"]) == list(range(40)) and rows.label[:8].nunique() > 3
    assert "n = 40" in run_command("report").stdout


def test_overwritten_weights_are_recomputed_and_outdate_earlier_results(tmp_path):
    from bench.models.architectures.classifiers import make_network

    write_cifar_c(tmp_path, ["fog"])
    options = {"datasets": "cifar10-c", "models": "resnet20@mine.pt:mean=0:std=1", "corruptions": "fog"}
    confidences = []
    for seed, methods in enumerate(["natural,bn", "natural"]):
        torch.manual_seed(seed)
        torch.save(make_network("resnet20", 10, 3, 32).state_dict(), "mine.pt")
        rows = bench.run(methods=methods, severities=1, **options)
        confidences.append(rows[rows.method == "natural"].confidence.tolist())
    assert confidences[0] != confidences[1]
    report = run_command("report").stdout
    assert report.count("| natural ") == 1
    assert re.search(r"\| bn .*\| outdated", report) and "the model's weights changed" in report


@pytest.mark.parametrize("network", ["swin", "convnext"])
def test_layernorm_models_adapt(tmp_path, network):
    write_cifar_c(tmp_path, ["fog"], count=9)
    options = {"datasets": "cifar10-c", "corruptions": "fog", "severities": 1, "batch_size": 4}
    rows = bench.run(methods="natural,tent,tesla", models=f"nets.py:make_{network}", **options)
    confidence = rows.pivot(index="sample", columns="method", values="confidence")
    assert confidence.shape == (9, 3) and confidence.notna().all(axis=None)
    assert (confidence.tent != confidence.natural).sum() == 5  # all but the first batch, which precedes any step
    assert (confidence.tesla != confidence.natural).any()


def test_fifteen_corruptions_use_the_memory_of_one(tmp_path):
    pytest.importorskip("resource")
    cell_bytes = write_cifar_c(tmp_path, ["one"], count=10_000).nbytes / 5
    for name in BENCHMARK:
        (tmp_path / f"CIFAR-10-C/{name}.npy").hardlink_to(tmp_path / "CIFAR-10-C/one.npy")
    program = (
        "import resource, sys; from bench.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
    )
    flags = format_flags(methods="bn", device="cpu", datasets="cifar10-c", models="nets.py:make_small", severities=5)

    def measure_peak_bytes(corruptions):
        # The fork server inherits this process's peak memory, but fork resets it to the server's current size.
        with ForkedProcess("-c", program, "run", *flags, "--corruptions", corruptions, "--results", corruptions) as run:
            output, messages = run.communicate()
        assert run.returncode == 0, messages
        return int(output.split()[-1])

    one_peak, fifteen_peak = map(measure_peak_bytes, ("fog", "all"))
    assert fifteen_peak - one_peak < 3 * cell_bytes  # keeping the other cells would take fourteen
