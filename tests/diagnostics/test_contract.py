"""`bench check` accepts correct methods and names the failed check of faulty ones."""

import pytest
from workspace import PLAIN_METHOD_BODY, make_method_source

LOOP_HEADER = "for images in stream:\n    "


def run_check(workspace, *sources):
    workspace.write_plugin(*sources)
    return workspace.invoke_cli("check", "mine", "--plugin", "mine.py", "--models", "network.py:tiny")


@pytest.mark.parametrize(
    ("body", "decorator_arguments"),
    [
        (LOOP_HEADER + "yield model(images) + torch.rand(10)", ""),
        (LOOP_HEADER + "yield model(images) + stream.draws(10)", "state='episodic'"),
    ],
)
def test_correct_method_passes_and_nothing_is_stored(workspace, body, decorator_arguments):
    result = run_check(workspace, make_method_source("mine", body, decorator_arguments=decorator_arguments))
    assert result.exit_code == 0 and {line.split()[0] for line in result.stdout.splitlines()} == {"ok"}
    assert not workspace.store.directory.exists()


@pytest.mark.parametrize(
    ("body", "decorator_arguments", "failed_check"),
    [
        (LOOP_HEADER + "yield model(images).squeeze()", "", "one row per image at any batch size: At batch size 7"),
        (LOOP_HEADER + "yield model(images) + torch.rand(10)", "one_core=True", "uses no global generator"),
        (LOOP_HEADER + "yield model(images).softmax(1)", "", "yields logits"),
        (LOOP_HEADER + "GLOBAL_STATE.append(1)\n    yield model(images) * len(GLOBAL_STATE)", "", "no state leaks"),
        (
            LOOP_HEADER
            + "GLOBAL_STATE[:] = GLOBAL_STATE or [images.mean()]\n    yield model(images) * GLOBAL_STATE[0]",
            "",
            "no state leaks",
        ),
        (
            "import numpy\n" + LOOP_HEADER + "yield model(images) * numpy.random.default_rng().random()",
            "",
            "no state leaks",
        ),
        (
            "stream.probe = model.train()\n"
            + PLAIN_METHOD_BODY
            + " + model.network[1].running_mean.sum() * torch.arange(10)",
            "",
            "probing",
        ),
        (
            "for _ in range(-(-stream.size // stream.batch_size)):\n    yield model(next(stream))",
            "",
            "runs under the multi",
        ),
        ("model.train()\n" + PLAIN_METHOD_BODY, "state='episodic'", "batch size changes only rounding"),
    ],
)
def test_faulty_method_fails_the_matching_check(workspace, body, decorator_arguments, failed_check):
    result = run_check(
        workspace, "GLOBAL_STATE = []", make_method_source("mine", body, decorator_arguments=decorator_arguments)
    )
    assert result.exit_code == 1 and f"FAILED  {failed_check}" in result.stdout


def test_mutation_of_an_uncopied_source_model_is_detected(workspace, monkeypatch):
    monkeypatch.setattr("bench.engine.driver_factory.deepcopy", lambda value, memo=None: value)
    assert (
        "FAILED  the source model is unchanged"
        in run_check(workspace, make_method_source("mine", "model.train()\n" + PLAIN_METHOD_BODY)).stdout
    )


def test_method_that_does_not_apply_to_the_model_is_an_error(workspace):
    result = run_check(workspace, make_method_source("mine", decorator_arguments="needs=['rotation']"))
    assert result.exit_code == 1 and "needs a rotation head" in result.stderr and not result.stdout
