"""The guarantees that a method may rely on, and the errors for one that violates the contract."""

import numpy as np
import pytest
import torch
from workspace import make_method_source

import bench

LOOP = "for images in stream:\n    "
# A method's body, and a part of the reason that is recorded.
FAULTS = {
    "reads-ahead": ("for images in list(stream):\n    yield model(images)", "read ahead"),
    "catches-error": (LOOP + "try: next(stream)\n    except Exception: pass\n    yield model(images)", "read ahead"),
    "too-few": ("yield model(next(stream))", "stopped after 8 images"),
    "skips-last": (LOOP + "if len(images) == 8: yield model(images)", "skipped a batch"),
    "twice": (LOOP + "yield model(images)\n    yield model(images)", "without taking a batch"),
    "one-more": (LOOP + "yield model(images)\nyield model(images)", "after the stream's end"),
    "returns": ("return []", "must be a generator"),
    "few-rows": (LOOP + "yield model(images)[1:]", "shape (7, 10); yield (8, 10)"),
    "few-classes": (LOOP + "yield model(images)[:, 1:]", "shape (8, 9); yield (8, 10)"),
    "argmax": (LOOP + "yield model(images).argmax(1)", "shape (8,)"),
    "nothing": (LOOP + "yield", "NoneType"),
    "nan": (LOOP + "yield model(images) * (1 if len(images) == 8 else torch.nan)", "non-finite logits"),
    "infinite": (LOOP + "yield model(images) / 0", "non-finite logits"),
    "label-10": (LOOP + "yield bench.Prediction(model(images), torch.full([len(images)], 10))", "outside 0 to 9"),
    "raises": (LOOP + "yield 1 / 0", "ZeroDivisionError: division by zero (mine.py, line"),
    "exits": (LOOP + "yield sys.exit(0)", "SystemExit"),
    "gpu-memory": (LOOP + "yield model(images)\n    raise torch.OutOfMemoryError", "Out of memory at batch size 8"),
    "cpu-memory": (LOOP + "yield torch.empty(2**60, dtype=torch.uint8)", "Out of memory at batch size 8"),
    "undeclared": (LOOP + "yield stream.source_statistics()", 'needs=["source-statistics"]'),
    "early-ids": ("yield stream.ids", "no current batch"),
}


def test_each_fault_is_recorded_and_the_other_cells_continue(workspace):
    workspace.write_plugin(*(make_method_source(name, body) for name, (body, _) in FAULTS.items()))
    command_result = workspace.invoke_run(",".join([*FAULTS, "natural"]))
    assert command_result.exit_code == 1 and f"{len(FAULTS)} cells of {len(FAULTS) + 1} failed" in command_result.stderr
    assert "FAILED" in command_result.stdout
    *failed, successful = workspace.store.read_results()
    for result, (name, (_, reason)) in zip(failed, FAULTS.items(), strict=True):
        assert (result.cell.method, result.status) == (name, "failed") and reason in result.reason
    assert successful.status == "ok" and list(workspace.get_file_signatures()) == [successful.path]


def test_a_failed_cell_is_retried_and_its_failure_record_deleted(workspace):
    workspace.write_plugin(
        make_method_source("mine", LOOP + "os.rmdir('license')\n    os.mkdir('license')\n    yield model(images)")
    )
    with pytest.raises(bench.CellsFailed, match="FileNotFoundError"):
        workspace.run_sweep("mine,natural")
    (workspace.store.directory.parent / "license").mkdir()
    assert workspace.run_and_list_computed("mine,natural") == ["mine"]
    assert not list(workspace.store.directory.glob("failures/*"))


def test_129_images_in_batches_of_64_give_129_rows(workspace):
    rows = workspace.run_sweep("natural,bn,tent", limit=129, batch_size=64)
    for _, group in rows.groupby("method"):
        assert group.step.value_counts().to_dict() == {0: 64, 1: 64, 2: 1} and group["sample"].is_unique


def test_the_model_is_fresh_and_the_stream_holds_plain_images(workspace):
    body = """
        assert not any(part.training for part in model.modules())
        assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
        assert (stream.classes, stream.flips, stream.size, stream.batch_size, len(stream)) == (10, False, 20, 8, 3)
        for images in stream:
            assert images.dtype == torch.float32 and images.shape[1:] == (1, 28, 28)
            assert images.min() == 0 and images.max() == 1
            yield model(images)
        model.train()(images).sum().backward()
    """
    workspace.write_plugin(make_method_source("mine", body))
    assert len(workspace.run_sweep("mine", seeds="0,1")) == 40


def test_a_method_cannot_change_its_past_predictions_nor_the_next_method_s_images(workspace):
    body = """
        for images in stream:
            logits = model(images).detach()
            yield logits
            logits.zero_(), images.zero_()
    """
    workspace.write_plugin(make_method_source("mine", body))
    mine, natural = (rows for _, rows in workspace.run_sweep("mine,natural").groupby("method"))
    assert mine.confidence.tolist() == natural.confidence.tolist()


def test_a_seed_sets_the_order_and_the_noise_for_all_methods_alike(workspace):
    body = LOOP + "yield bench.Prediction(model(images), notes={'sum': images.sum((1, 2, 3))})"
    workspace.write_plugin(
        make_method_source("one", body), make_method_source("other", body, decorator_arguments="batch_size=3")
    )
    rows = workspace.run_sweep("one,other", seeds="0,1", batch_size=None)
    observations = {
        key: (group["sample"].tolist(), group.note_sum.tolist()) for key, group in rows.groupby(["method", "seed"])
    }
    assert observations["one", 0] == observations["other", 0] and observations["one", 1] == observations["other", 1]
    (order, sums), (other_order, other_sums) = observations["one", 0], observations["one", 1]
    assert order != other_order and sorted(order) == sorted(other_order) and sorted(sums) != sorted(other_sums)


def test_an_image_s_draws_do_not_depend_on_the_batch_size(workspace):
    notes = "{'first': stream.draws(3)[:, 2], 'second': stream.draws()}"
    workspace.write_plugin(make_method_source("mine", LOOP + f"yield bench.Prediction(model(images), notes={notes})"))
    rows = workspace.run_sweep("mine", batch_size="1,7")
    unbatched, batched = (group[["note_first", "note_second"]].to_numpy() for _, group in rows.groupby("batch_size"))
    assert np.array_equal(unbatched, batched) and len(np.unique(unbatched)) == 40


def test_a_record_s_label_is_scored_in_place_of_the_argmax(workspace):
    workspace.write_plugin(
        make_method_source("mine", LOOP + "yield bench.Prediction(model(images), torch.full([len(images)], 7))")
    )
    rows = workspace.run_sweep("mine")
    assert set(rows.prediction) == {7} and (rows.label_rank == 0).equals(rows.label == 7)


def test_multi_pass_scores_the_last_pass_and_keeps_an_image_s_id(workspace):
    body = """
        bank = torch.zeros(stream.size)
        for images in stream:
            bank[stream.ids] += images.sum((1, 2, 3))
            assert stream.scored == (stream.epoch == 2)
            yield bench.Prediction(model(images), notes={"visits": bank[stream.ids] / images.sum((1, 2, 3))})
    """
    workspace.write_plugin(make_method_source("mine", body))
    rows = workspace.run_sweep("mine", protocol="multi-pass", epochs=2)
    assert rows.note_visits.tolist() == pytest.approx([3] * 20)


LEAKY = """
    import random, numpy as np
    torch.set_default_dtype(torch.float64)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        for images in stream:
            assert not torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
            assert torch.get_default_dtype() == torch.float64
            random.random(), np.random.rand(), torch.rand(1)
            yield model(images)
            if crash:
                raise RuntimeError("as asked")
"""
RANDOM = """
    import random, numpy as np
    for images in stream:
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and torch.ones(1).dtype == torch.float32
        yield model(images) * (random.random() + np.random.rand() + torch.rand(1))
"""


def test_grad_mode_autocast_and_random_state_stay_with_their_method(workspace):
    def get_global_state():
        return (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_rng_state().tolist(),
            np.random.get_state()[2],
        )

    workspace.write_plugin(
        make_method_source("leaky", LEAKY, parameters="crash=False"), make_method_source("random", RANDOM)
    )
    expected = workspace.run_sweep("random", results="expected")
    torch.rand(1)
    initial_state = get_global_state()
    with pytest.raises(bench.CellsFailed, match=r"1 cell of 3 .* as asked"):
        workspace.run_sweep("leaky,random", set="leaky.crash=false,true")
    assert get_global_state() == initial_state and not torch.is_autocast_enabled("cpu")
    assert bench.load(methods="random").equals(expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_caller_s_mode_changes_no_row(workspace, mode):
    with mode():
        rows = workspace.run_sweep("tent", results="inside")
    assert rows.equals(workspace.run_sweep("tent"))
