import json
import re
from itertools import count

import pytest
import torch
from click.testing import CliRunner
from forking import ForkedProcess

from bench.cli.train import command
from bench.data.catalog import open_dataset
from bench.models.loaders.checkpoint import read_description
from bench.models.source import load_source_model
from bench.training import loop
from bench.utils.errors import BenchError


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "model.safetensors"


def load_weights_hash(path, dataset):
    return load_source_model(str(path), dataset.metadata).weights


def invoke_train(*arguments):
    return CliRunner().invoke(command, ["--device", "cpu", *map(str, arguments)], catch_exceptions=False)


def test_training_converges_and_stores_its_description(make_job, output_path, tmp_path):
    description = read_description(make_job("jt", limit=1000, overrides={"epochs": 2}).run(output_path))
    assert description["clean_accuracy"] > 70
    assert (description["architecture"], description["recipe"]) == ("lenet-bn", "jt")
    assert description["training"]["settings"]["epochs"] == 2
    assert "2 epochs on 1,000 images" in description["note"]
    assert tmp_path.name not in json.dumps(description)


@pytest.mark.parametrize("recipe", ["jt", "ttcp++", "dae", "patch-gaussian", "contrastive"])
def test_resuming_in_every_stage_reproduces_the_uninterrupted_weights(
    recipe, make_job, mnist_demo, tmp_path, monkeypatch
):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "uninterrupted"))
    uninterrupted_path = make_job(recipe, overrides={"epochs": 2}).run()

    def interrupt_every_third_step(*arguments, call_counter=count(1), original_descend=loop.descend):  # noqa: B008
        if next(call_counter) % 3 == 0:
            raise KeyboardInterrupt
        original_descend(*arguments)

    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "interrupted"))
    monkeypatch.setattr(loop, "descend", interrupt_every_third_step)
    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", -1)
    job, interruption_count = make_job(recipe, overrides={"epochs": 2}), 0
    while not job.cached_path.exists() and interruption_count < 20:
        try:
            make_job(recipe, overrides={"epochs": 2}).run()
        except KeyboardInterrupt:
            interruption_count += 1
    assert interruption_count >= 2
    assert load_weights_hash(job.cached_path, mnist_demo) == load_weights_hash(uninterrupted_path, mnist_demo)
    assert not list((tmp_path / "interrupted").rglob("*.pt"))


def test_cache_paths_and_description_keys_are_stable(make_job, tmp_path, monkeypatch):
    """A checkpoint from an earlier version must keep its cache path and match the same job description."""
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    job = make_job("ttcp++")
    assert job.cached_path == tmp_path / "models/mnist-demo/lenet-bn-ttcp++.safetensors"
    assert job.description.keys() == {
        "architecture", "recipe", "start", "data", "seed", "precision", "settings", "teacher", "autoencoder",
    }  # fmt: skip
    assert job.description["data"].keys() == {"images", "count", "side", "padding", "flips"}


def test_a_killed_process_resumes_to_the_same_weights(mnist_demo, output_path, tmp_path, capsys):
    flags = ["--recipe", "jt", "--epochs", "3", "--limit", "128", "--device", "cpu"]
    script = (
        "import os, sys, torch\n"
        "from bench.cli.train import command\n"
        "from bench.training import loop\n"
        f"torch.set_num_threads({torch.get_num_threads()})\n"
        "loop.SAVE_INTERVAL_SECONDS, learning_rates = -1, []\n"
        "def set_lr(*arguments, original=loop.set_lr):\n"
        "    learning_rates.append(original(*arguments))\n"
        "    len(learning_rates) == 4 and os._exit(9)\n"
        "loop.set_lr = set_lr\n"
        "command(sys.argv[1:])\n"
    )
    with ForkedProcess("-c", script, *flags, "--out", output_path) as killed_process:
        assert killed_process.wait() == 9 and not output_path.exists()
    assert "resuming at step 3" in invoke_train(*flags, "--out", output_path).output + capsys.readouterr().err
    invoke_train(*flags, "--out", tmp_path / "uninterrupted.safetensors")
    assert load_weights_hash(output_path, mnist_demo) == load_weights_hash(
        tmp_path / "uninterrupted.safetensors", mnist_demo
    )


def test_existing_file_is_replaced_only_with_overwrite(make_job, output_path):
    original_content = make_job().run(output_path).read_bytes()
    modification_time = output_path.stat().st_mtime_ns
    assert make_job().run(output_path).stat().st_mtime_ns == modification_time
    with pytest.raises(BenchError, match="--overwrite"):
        make_job(seed=1).run(output_path)
    assert output_path.read_bytes() == original_content
    assert make_job(seed=1).run(output_path, overwrite=True).read_bytes() != original_content


def test_file_created_during_training_is_not_overwritten(make_job, output_path, monkeypatch):
    monkeypatch.setattr(loop, "set_lr", lambda *_: output_path.write_text("written by another job"))
    with pytest.raises(BenchError, match="--overwrite"):
        make_job(seed=2).run(output_path)
    assert output_path.read_text() == "written by another job"


def test_teacher_trained_with_overrides_is_not_cached_as_the_default_model(
    make_job, output_path, tmp_path, monkeypatch
):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    make_job("kd").run(output_path)
    assert not make_job().cached_path.exists()


def test_init_loads_pretrained_weights(make_job, checkpoints, real_data, image_directory, output_path, tmp_path):
    cifar, init = open_dataset("cifar10", real_data), str(checkpoints / "cifar10-resnet20.safetensors")
    make_job("jt", "resnet20", dataset=cifar, init=init, overrides={"epochs": 0}).run(output_path)
    images, source_model = torch.rand(2, 3, 32, 32), load_source_model(init, cifar.metadata).model
    torch.testing.assert_close(load_source_model(str(output_path), cifar.metadata).model(images), source_model(images))
    assert re.search("pretrained|weights of cifar10-resnet20", read_description(output_path)["note"])

    job = make_job("kd", "resnet20", dataset=open_dataset(f"folder:{image_directory}", tmp_path), limit=8, init=init)
    assert job.settings.lr == 1e-3 and job.initial_model.head.out_features == 2
    for model in job.initial_model, job._teacher.initial_model:
        assert torch.equal(model.network.conv1.weight, source_model.network.conv1.weight)


def test_imagenet_without_a_model_does_not_start_from_pretrained_weights(real_data):
    with pytest.raises(BenchError, match=r"is pretrained.*resnet50, to train from scratch"):
        invoke_train("--dataset", "imagenet", "--data-dir", real_data)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe jtt", "jt"),
        ("--model resnet27", "resnet26"),
        ("--epochs -1", "at least 0"),
        ("--lr nan", "a number"),
        ("--set epoch=3", "epochs"),
        ("--batch-size 1", "Raise --batch-size"),
        ("--limit 5000", "4,000 training images"),
        ("--out models", "model.safetensors"),
        ("--teacher lenet", "has no teacher"),
        ("--recipe kd --autoencoder vq.safetensors", "has no autoencoder"),
        ("--recipe kd --teacher missing.safetensors", "no file"),
        ("--recipe ttcp++ --set width=20", "multiple of 16"),
        ("--recipe ttcp++ --set codes=1e12", "to 65536"),
        ("--recipe jt --model mobilenetv2", "rotation branch"),
    ],
)
def test_invalid_flags_are_rejected_before_training(flags, message, monkeypatch):
    monkeypatch.setattr(loop.TrainingLoop, "run", lambda *_: pytest.fail("training started"))
    with pytest.raises(BenchError, match=message):
        invoke_train(*flags.split(), "--overwrite")


def test_autoencoder_of_the_wrong_type_is_rejected(make_job, output_path):
    with pytest.raises(BenchError, match="not a vq autoencoder"):
        make_job("vq", autoencoder=str(make_job("dae").run(output_path))).run(output_path.with_stem("other"))


def test_divergence_writes_no_checkpoint(make_job, output_path):
    with pytest.raises(BenchError, match="lower --lr"):
        make_job(architecture="lenet", overrides={"lr": 1e30, "optimizer": "sgd"}).run(output_path)
    assert not output_path.exists()
