import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.models.architectures.autoencoder import VQAutoencoder, load_autoencoder
from bench.models.build import build_model
from bench.models.loaders.checkpoint import read_description, save_checkpoint
from bench.models.source import load_source_model
from bench.utils.errors import BenchError

PET_CLASSES = ("cat", "dog", "fox")
DESCRIPTION = {
    "architecture": "lenet-bn",
    "recipe": "ttcp++",
    "training": {"epochs": 2},
    "clean_accuracy": 88.5,
    "note": "é",
}


@pytest.fixture
def model(make_metadata, images):
    model = build_model("lenet-bn", make_metadata(PET_CLASSES), pretext_task_count=1).to(
        memory_format=torch.channels_last
    )
    model.autoencoder = VQAutoencoder(3, 16, 8, 4)
    model(images)  # Update the running statistics.
    return model.eval()


@pytest.fixture
def path(model, make_metadata, tmp_path):
    save_checkpoint(tmp_path / "pets.safetensors", model, metadata=make_metadata(PET_CLASSES), **DESCRIPTION)
    return tmp_path / "pets.safetensors"


def test_checkpoint_restores_the_model_and_its_description(model, path, make_metadata, images):
    source = load_source_model(str(path), make_metadata(PET_CLASSES))
    assert (source.name, source.recipe, source.clean_accuracy, source.note) == ("pets", "ttcp++", 88.5, "é")
    assert DESCRIPTION.items() <= read_description(path).items()
    assert not source.model.training
    torch.testing.assert_close(source.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(source.model(images), model(images))
    torch.testing.assert_close(load_autoencoder(path).state_dict(), model.autoencoder.state_dict(), rtol=0, atol=0)


def test_the_stored_keys_are_stable(path):
    """Renaming a dataclass field must not change the file format."""
    description = read_description(path)
    assert description["preprocess"] == {"size": 32, "crop": 1.0, "interpolation": "bilinear", "channels": 3}
    assert description["facts"].keys() >= {
        "name", "family", "source", "classes", "side", "task", "metric", "channels", "flips", "padding", "released",
        "identity", "architecture", "corruptions", "held_out", "note",
    }  # fmt: skip


def test_hashes_ignore_the_path_and_loading_preserves_the_rng_state(path, make_metadata, tmp_path):
    rng_state = torch.get_rng_state()
    original_source = load_source_model(str(path), make_metadata(PET_CLASSES))
    copied_source = load_source_model(
        str(shutil.copy(path, tmp_path / "a@b c.safetensors")), make_metadata(PET_CLASSES)
    )
    assert (original_source.weights, original_source.code) == (copied_source.weights, copied_source.code)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("key", ["network.trunk.bn1.running_var", "network.rotation.fc.bias", "autoencoder.codebook"])
def test_changed_weights_change_only_the_weights_hash(key, model, path, make_metadata):
    original_source = load_source_model(str(path), make_metadata(PET_CLASSES))
    model.state_dict()[key][0] += 1e-3
    save_checkpoint(path, model, metadata=make_metadata(PET_CLASSES), **DESCRIPTION)
    modified_source = load_source_model(str(path), make_metadata(PET_CLASSES))
    assert modified_source.weights != original_source.weights
    assert modified_source.code == original_source.code


def test_declared_class_names_are_matched_by_name(model, path, make_metadata, images):
    source = load_source_model(str(path), make_metadata(("fox", "cat")))
    torch.testing.assert_close(source.model(images), model(images)[:, [2, 0]])
    assert source.clean_accuracy is None
    assert source.code != load_source_model(str(path), make_metadata(("cat", "fox"))).code


def test_declared_accuracy_applies_only_to_the_training_source(path, make_metadata):
    assert load_source_model(str(path), make_metadata(PET_CLASSES, source="other")).clean_accuracy is None


def test_different_classes_are_rejected(path, make_metadata):
    with pytest.raises(BenchError, match=r"trained on other classes .*owl"):
        load_source_model(str(path), make_metadata(("cat", "dog", "owl")))
    with pytest.raises(BenchError, match="3 outputs, but toy has 10 classes"):
        load_source_model(str(path), make_metadata(10))


@pytest.mark.parametrize(
    ("overrides", "message"), [({"format": 2}, "Upgrade ttabench"), ({"preprocess": 3}, "is damaged")]
)
def test_invalid_description_is_rejected(overrides, message, path, make_metadata):
    edited_path = path.with_name("other.safetensors")
    save_file(load_file(path), edited_path, {"ttabench": json.dumps(read_description(path) | overrides)})
    with pytest.raises(BenchError, match=message):
        load_source_model(str(edited_path), make_metadata(PET_CLASSES))


def test_init_keeps_the_head_only_for_the_same_classes(model, path, make_metadata):
    same_class_model = build_model("lenet-bn", make_metadata(PET_CLASSES), init=str(path))
    other_class_model = build_model("lenet-bn", make_metadata(3), init=str(path))
    assert torch.equal(same_class_model.head.weight, model.head.weight)
    assert not torch.equal(other_class_model.head.weight, model.head.weight)
    assert torch.equal(other_class_model.network.fc2.weight, model.network.classifier.fc2.weight)
    with pytest.raises(BenchError, match="does not match resnet20"):
        build_model("resnet20", make_metadata(3), init=str(path))
