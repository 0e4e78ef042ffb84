from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import bench
from bench.data.catalog import open_dataset
from bench.models.loaders.checkpoint import read_description
from bench.models.source import load_source_model
from bench.training.recipes import RECIPES, is_recipe_compatible


def load_model(path, dataset):
    return load_source_model(str(path), dataset.metadata).model


def make_objective_and_batch(job, batch_size=8):
    """Return the objective of the untrained model in eval mode, and a batch whose draws make augmentation a no-op."""
    teacher = job._teacher and job._teacher.initial_model
    objective = job._build_objective(teacher, job.initial_model.autoencoder, None)
    objective.model.eval()
    images = objective.training_set.images
    pixels, labels = (
        torch.from_numpy(images.read(torch.arange(batch_size).numpy())),
        torch.tensor(images.labels[:batch_size]),
    )
    return objective, (pixels, labels, torch.full((batch_size, objective.draw_count), 0.5))


@pytest.mark.parametrize("name", RECIPES)
def test_every_component_of_a_recipe_is_trained_and_saved(name, make_job, mnist_demo, tmp_path):
    recipe, job = RECIPES[name], make_job(name)
    source = load_source_model(str(job.run(tmp_path / "model.safetensors")), mnist_demo.metadata)
    components = {"rotation": recipe.pretext, "autoencoder": recipe.autoencoder, "projection": recipe.contrastive}
    assert source.recipe == name
    assert source.model.get_capabilities() & components.keys() == {key for key, value in components.items() if value}
    initial_parameters, final_parameters = (
        dict(job.initial_model.named_parameters()),
        dict(source.model.named_parameters()),
    )
    assert initial_parameters.keys() == final_parameters.keys()
    assert not [
        key
        for key in initial_parameters
        if key.endswith("weight") and torch.equal(initial_parameters[key], final_parameters[key])
    ]
    assert ("Gaussian noise" in source.note) == (name in ("dae", "patch-gaussian"))


@pytest.mark.parametrize("name", RECIPES)
def test_objective_needs_no_host_synchronization(name, make_job, monkeypatch):
    objective, batch = make_objective_and_batch(make_job(name))
    for model in filter(None, (objective.model, objective.teacher)):
        model.to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # autocast rejects the meta device.
    assert objective(*(tensor.to("meta") for tensor in batch)).shape == ()


@pytest.mark.parametrize("architecture", ["lenet", "lenet-bn"])
@pytest.mark.parametrize("name", ["jt", "jt-rotated", "ttcp++"])
def test_joint_losses_match_the_papers(name, architecture, make_job):
    objective, (pixels, labels, draws) = make_objective_and_batch(
        make_job(name, architecture, overrides={"rotations": "all"})
    )
    model, clean_images = objective.model, pixels.permute(0, 3, 1, 2) / 255
    inputs = model.reconstruct(clean_images) if name == "ttcp++" else clean_images
    rotated_images = torch.cat([inputs.rot90(quarter_turns, (2, 3)) for quarter_turns in range(4)])
    expected = F.cross_entropy(
        model.predict_rotation(model.encode(rotated_images)), torch.arange(4).repeat_interleave(8)
    )
    expected += F.cross_entropy(
        *((model(rotated_images), labels.repeat(4)) if name == "jt-rotated" else (model(inputs), labels))
    )
    if name == "ttcp++":
        expected += objective.settings.kd_weight * (objective.teacher(clean_images) - model(inputs)).norm(dim=1).mean()
    torch.testing.assert_close(objective(pixels, labels, draws), expected)


def test_ssdn_logits_depend_on_the_rotation_branch(make_job, mnist_demo, tmp_path):
    model, images = (
        load_model(make_job("ssdn").run(tmp_path / "model.safetensors"), mnist_demo),
        torch.rand(3, 1, 28, 28),
    )
    torch.testing.assert_close(model(images)[1:2], model(images[1:2]))
    (gradient,) = torch.autograd.grad(model(images).square().sum(), model.rotation.fc1.weight)
    assert gradient.any()


def test_contrastive_recipe_is_initialized_from_the_natural_model(make_job, mnist_demo, tmp_path):
    job = make_job("contrastive", overrides={"lr": 0})
    model = load_model(job.run(tmp_path / "model.safetensors"), mnist_demo)
    natural_model = load_model(job._dependencies["warm_start"].dependency_path, mnist_demo)
    assert torch.equal(model.head.weight, natural_model.head.weight)
    assert model.projection(model.features(torch.rand(2, 1, 28, 28))).shape == (2, 128)


def test_teacher_accepts_any_model_spec_and_input_size(make_job, tmp_path):
    (tmp_path / "nets.py").write_text(
        "from torch import nn\n"
        "def make():\n"
        "    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))\n"
    )
    teacher_path = make_job(architecture="lenet", size=40).run(tmp_path / "teacher.safetensors")
    student_paths = [
        make_job("kd", teacher=teacher).run(tmp_path / f"{index}.safetensors")
        for index, teacher in enumerate([str(teacher_path), f"{tmp_path / 'nets.py'}:make", "wrn10-1", None])
    ]
    assert len({load_source_model(str(path), make_job().dataset.metadata).weights for path in student_paths}) == 4


@pytest.mark.parametrize("architecture", ["resnet18", "resnet50-gn", "wrn10-1"])
def test_rotation_methods_run_on_an_image_directory(architecture, make_job, image_directory, tmp_path):
    dataset, teacher = open_dataset(f"folder:{image_directory}", tmp_path), "lenet"
    overrides = {"rotations": "one", "lr": 1e-3}
    job = make_job("ttcp++", architecture, dataset=dataset, limit=4, size=32, teacher=teacher, overrides=overrides)
    path = job.run(tmp_path / "model.safetensors")
    rows = bench.run(
        methods="jt,ttt,ttcp,ttcp++",
        datasets=f"folder:{image_directory}",
        models=str(path),
        set={"ttt": {"steps": 1, "copies": 2}, "ttcp.steps": 1, "ttcp++.steps": 1},
        limit=2,
        device="cpu",
        results=tmp_path / "results",
    )
    assert rows.groupby("method", observed=True).size().to_dict() == {"jt": 2, "ttt": 2, "ttcp": 2, "ttcp++": 2}
    assert "none held out" in read_description(path)["note"]


@pytest.mark.parametrize(
    ("trained_recipe", "required_recipe", "is_compatible"),
    [
        ("ttcp++", "jt", True),
        ("augmix", "natural", True),
        ("pretrained", "augmix", True),
        ("natural", "augmix", False),
        ("jt", "jt-rotated", False),
        ("jt", "ssdn", False),
        ("ttcp++-crop", "ttcp++", False),
        ("vq", "dae", False),
    ],
)
def test_recipe_compatibility(trained_recipe, required_recipe, is_compatible):
    assert is_recipe_compatible(trained_recipe, required_recipe) == is_compatible
