"""FOA, SPA, COME, REM, NEO and ViDA reproduce the outputs of their authors' code.

vit_reference.json has the first four logits of each image in the last batch. The authors' code computed them with the
network and images of tiny_vits.py, and with the random draws of seed 0. For speed, their constants for FOA's population
and ViDA's views were lowered. FOA has 24 prompts, which keeps CMA-ES from reaching its first eigendecomposition, whose
signs depend on the LAPACK build.
"""

import json
from pathlib import Path

import pytest
import torch
from tiny_vits import build_reference_vit, load_reference_images

import bench

REFERENCE = json.loads(Path(__file__).with_name("vit_reference.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def network_and_inputs():
    return build_reference_vit(), 2 * load_reference_images() - 1


@pytest.mark.parametrize("case", REFERENCE.values(), ids=REFERENCE)
def test_logits_match_the_authors(case, network_and_inputs):
    network, inputs = network_and_inputs
    options = {"mean": 0.5, "std": 0.5, "source_data": inputs[-8:], "batch_size": 64, "flips": True}
    adapter = bench.adapt(case["method"], network, **options, **case["parameters"])
    batches = inputs.split(4)[: case["batch_count"]]
    *_, logits = map(adapter, batches)
    expected = torch.tensor(case["logits"]).view(4, 4)
    torch.testing.assert_close(logits[:, :4], expected, atol=1e-3, rtol=0)
    assert (network(batches[-1])[:, :4] - expected).abs().max() > 0.1  # the case depends on the adaptation
