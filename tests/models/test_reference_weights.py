from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from bench.data.catalog import open_dataset
from bench.models.accuracy_check import check_clean_accuracy, compute_accuracy
from bench.models.architectures.autoencoder import load_autoencoder
from bench.models.build import build_model
from bench.models.source import load_source_model
from bench.streams.batch_loader import to_float
from bench.utils.errors import BenchError

CPU = torch.device("cpu")


def read_clean_pixels(dataset, image_count):
    return dataset.source_test_images(None, image_count).read(np.arange(image_count))


@pytest.mark.parametrize(
    ("checkpoint_name", "oracle_name", "oracle_key"),
    [("cifar10-resnet20", "resnet20", "natural"), ("cifar10-resnet26-jt", "resnet26", "jt")],
)
def test_logits_match_the_reference_implementation(
    checkpoint_name, oracle_name, oracle_key, checkpoints, oracles, cifar10
):
    clean_images = read_clean_pixels(cifar10, 100) / 255.0
    noisy_pixels = (
        np.clip(clean_images + np.random.RandomState(0).normal(0, 0.10, clean_images.shape), 0, 1) * 255
    ).astype(np.uint8)
    model = load_source_model(str(checkpoints / f"{checkpoint_name}.safetensors"), cifar10.metadata).model
    with torch.no_grad():
        logits = model(to_float(torch.from_numpy(noisy_pixels)))
    np.testing.assert_allclose(logits, np.load(oracles / f"{oracle_name}-gaussian5.npz")[oracle_key][:100], atol=1e-3)


@pytest.mark.parametrize(
    ("spec", "dataset_name", "published_accuracy"),
    [
        ("{0}/cifar10-resnet26-natural.safetensors", "cifar10", 90.7),
        ("{0}/memo-resnet26.pth", "cifar10", 90.83),
        ("{0}/cifar10-wrn40-2.safetensors", "cifar10", 93.5),
        ("{0}/cifar100-resnet56.safetensors", "cifar100", 72.63),
        ("{0}/cifar10-resnet26-student.safetensors:autoencoder={0}/cifar10-vq.safetensors", "cifar10", 75.7),
    ],
)
def test_state_dicts_reach_their_published_accuracy(spec, dataset_name, published_accuracy, checkpoints, real_data):
    dataset, image_count = open_dataset(dataset_name, real_data), 150
    model = load_source_model(spec.format(checkpoints), dataset.metadata).model
    three_sigma = 3 * (published_accuracy * (100 - published_accuracy) / image_count) ** 0.5
    actual_accuracy = compute_accuracy(model, dataset.source_test_images(model.preprocess, image_count), CPU)
    assert actual_accuracy == pytest.approx(published_accuracy, abs=three_sigma)


def test_autoencoder_reaches_its_recorded_psnr(checkpoints, cifar10):
    clean_images = to_float(torch.from_numpy(read_clean_pixels(cifar10, 200)))
    with torch.no_grad():
        mean_squared_error = (
            (load_autoencoder(checkpoints / "cifar10-vq.safetensors")(clean_images) - clean_images).square().mean()
        )
    assert -10 * mean_squared_error.log10().item() == pytest.approx(24.4, abs=0.4)


def test_an_autoencoder_is_rejected_as_a_classifier(checkpoints, make_metadata):
    with pytest.raises(BenchError, match="is an autoencoder"):
        load_source_model(str(checkpoints / "cifar10-vq.safetensors"), make_metadata())


def test_wide_resnet_trained_on_normalized_images_is_not_detected_as_raw(checkpoints, cifar10, tmp_path):
    path = checkpoints / "cifar10-wrn40-2.safetensors"
    centered_model = load_source_model(f"{path}:mean=0.5:std=0.5", cifar10.metadata).model
    first_batch_norm = centered_model.network.block1.layer[0].bn1.train()
    first_batch_norm.momentum = 1.0
    with torch.no_grad():
        centered_model(to_float(torch.from_numpy(read_clean_pixels(cifar10, 32))))
    torch.save(centered_model.network.state_dict(), tmp_path / "centered.pt")
    with pytest.raises(BenchError, match="does not record its input normalization"):
        load_source_model(str(tmp_path / "centered.pt"), cifar10.metadata)


def test_wrong_normalization_fails_the_accuracy_check(checkpoints, cifar10):
    path = checkpoints / "cifar10-resnet20.safetensors"
    correct_source, misconfigured_source = (
        replace(load_source_model(spec, cifar10.metadata), clean_accuracy=92.6)
        for spec in (str(path), f"{path}:mean=0.5:std=0.5")
    )
    check_clean_accuracy(correct_source, cifar10, CPU)
    with pytest.raises(BenchError, match=r"declares a clean accuracy of 92\.6%, but scores"):
        check_clean_accuracy(misconfigured_source, cifar10, CPU)


def test_init_with_other_classes_replaces_only_the_head(checkpoints, make_metadata):
    path = checkpoints / "cifar10-resnet26-jt.safetensors"
    stored_state = load_file(path)
    state_dict = build_model("resnet26", make_metadata(7), pretext_task_count=1, init=str(path)).network.state_dict()
    changed_keys = {key for key in stored_state if not torch.equal(state_dict[key], stored_state[key].float())}
    assert changed_keys == {"classifier.fc.weight", "classifier.fc.bias"}
