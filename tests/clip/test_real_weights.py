"""OpenAI's ViT-B/16 gives open_clip's zero-shot logits, and the outputs of the authors' prompt tuning."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from method_runner import run_method
from prompt_reference import read_prompt_reference

from bench.data.catalog import open_dataset
from bench.models.source import load_source_model
from bench.streams.batch_loader import load_input_batches

IMAGE_COUNT = 12
REPOSITORY = "timm/vit_base_patch16_clip_224.openai"


def test_vit_b_16_matches_open_clip_and_the_authors(real_data, oracles, monkeypatch):
    """This is one test because each xdist worker would load the model again."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 300)  # a larger value can overflow the client
    try:
        hf_hub_download(REPOSITORY, "open_clip_model.safetensors")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"cannot download {REPOSITORY}: {error}")
    dataset = open_dataset("imagenet-a", real_data)
    model = load_source_model("clip:ViT-B-16", dataset.metadata).model.requires_grad_(False)
    images = dataset.test_images("clean", 0, seed=0, limit=IMAGE_COUNT, preprocess=model.preprocess)
    ((inputs, _),) = load_input_batches(images, model.preprocess, torch.device("cpu"), IMAGE_COUNT)
    with np.load(oracles / "clip-imagenet-a.npz") as oracle:
        indices = [oracle["files"].tolist().index("/".join(Path(path).parts[-2:])) for path in images.files.get_paths()]
        assert images.labels.tolist() == oracle["labels"][indices].tolist()
        assert model(inputs).numpy() == pytest.approx(oracle["logits"][indices], abs=1e-3)

    reference = read_prompt_reference()
    model.network.visual = torch.nn.Identity()  # the features are stored, and each run copies the model
    model.text.class_names = [model.text.class_names[index] for index in reference["class_indices"]]
    for method, parameters in [
        ("tpt", {"steps": 1}),
        ("tpt", {"steps": 2}),
        ("c-tpt", {"steps": 1, "dispersion_weight": 20}),
    ]:
        expected = reference[f"{method}-{parameters['steps']}"]
        actual = run_method(
            method, model, inputs[: len(expected)], view_features=reference["view_features"], **parameters
        )
        torch.testing.assert_close(actual.logits, expected, atol=0.01, rtol=0)
