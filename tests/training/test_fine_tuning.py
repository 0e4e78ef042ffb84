"""Fine-tuning fits a new head whatever the scale of the features, and training reports its fit."""

import pytest
import torch

from bench.models.source import load_source_model
from bench.training.linear_probe import _fit_logistic_regression, initialize_head
from bench.training.recipes import RECIPES, get_default_settings


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_regression_does_not_depend_on_the_feature_scale(scale):
    labels, generator = torch.arange(60) % 3, torch.Generator().manual_seed(0)
    features = 5 + 3 * torch.eye(8)[labels] + torch.rand(60, 8, generator=generator)

    def compute_probabilities(features):
        return torch.nn.functional.linear(features, **_fit_logistic_regression(features, labels, 4)).softmax(1)

    actual = compute_probabilities(scale * features)
    assert torch.equal(actual.argmax(1), labels)
    torch.testing.assert_close(actual, compute_probabilities(features), atol=1e-2, rtol=0)


def test_only_an_untrained_head_is_refitted(make_job):
    job = make_job(overrides={"probe_images": 48})
    model, arguments = job.initial_model, (job._training_set, job.settings)
    initial_weight = model.head.weight.clone()
    initialize_head(model, *arguments, seed=0)
    assert not torch.equal(model.head.weight, initial_weight)
    trained_state = {name: 2 * tensor for name, tensor in model.head.state_dict().items()}
    model.head.load_state_dict(trained_state)
    initialize_head(model, *arguments, seed=0)
    assert torch.equal(model.head.weight, trained_state["weight"])


def test_only_pretrained_weights_get_a_linear_probe(make_job, mnist_demo):
    arguments = "timm:resnet18.a1_in1k", RECIPES["natural"], mnist_demo.metadata, 224
    assert get_default_settings(*arguments, is_pretrained=True).probe_images == 5000
    assert "probe_images" not in make_job().description["settings"]


def test_training_prints_its_loss_and_accuracy(make_job, mnist_demo, tmp_path, capsys):
    job = make_job()
    model = load_source_model(str(job.run(tmp_path / "model.safetensors")), mnist_demo.metadata).model
    images = job._training_set.images
    inputs = job._training_set.convert_pixels(torch.from_numpy(images.read(torch.arange(48).numpy())))
    logits, labels = model(inputs), torch.tensor(images.labels[:48]).long()
    loss, accuracy = torch.nn.functional.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()
    expected = f"loss {loss:.3f} and accuracy {100 * accuracy:.1f}% on 48 training images"
    assert expected in " ".join(capsys.readouterr().err.split())
