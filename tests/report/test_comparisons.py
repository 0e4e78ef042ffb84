"""Test paired comparisons, published values and `bench diff`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bench.report.paired import compute_paired_effect
from bench.schema.corruption_groups import BENCHMARK


def make_rows(is_correct, nll=None):
    sample = np.arange(len(is_correct))
    return {
        "sample": sample,
        "label": sample * 0,
        "prediction": 1 - is_correct,
        "nll": is_correct if nll is None else nll,
    }


@pytest.mark.parametrize(("metric", "size"), [("accuracy", 400), ("nll", 400), ("nll", 1500)])
def test_interval_agrees_with_scipy(metric, size):
    rng = np.random.default_rng(0)
    first, second = (
        make_rows(rng.binomial(1, probability, size), rng.exponential(probability, size)) for probability in (0.6, 0.7)
    )
    changes = second["nll"] - first["nll"] if metric == "nll" else 100 * (first["prediction"] - second["prediction"])
    expected = stats.bootstrap([changes], np.mean, method="percentile", random_state=rng)
    actual = compute_paired_effect([(first, second)], metric)
    assert actual.change == pytest.approx(changes.mean())
    # A 2.5% quantile of 2,000 draws varies by 0.06 standard errors.
    assert (actual.low, actual.high) == pytest.approx(expected.confidence_interval, abs=0.25 * expected.standard_error)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1), st.randoms())
def test_interval_is_invariant_to_order_and_repeated_images(outcomes, random):
    first, second = map(make_rows, np.array(outcomes, int).T)
    single_visit = compute_paired_effect([(first, second)], "accuracy")
    assert (single_visit.fixed_count, single_visit.broken_count) == (
        outcomes.count((False, True)),
        outcomes.count((True, False)),
    )
    order = random.sample(list(range(len(outcomes))) * 2, 2 * len(outcomes))
    recurring = [
        {name: rows[name][indices] for name in rows} for rows, indices in ((first, order), (second, order[::-1]))
    ]
    repeated = compute_paired_effect([recurring, (first, second)], "accuracy")
    assert (repeated.change, repeated.low, repeated.high) == pytest.approx(
        (single_visit.change, single_visit.low, single_visit.high)
    )
    assert (repeated.fixed_count, repeated.image_count) == (3 * single_visit.fixed_count, len(outcomes))


def test_baseline_adds_tables_of_gains_and_counts(store):
    store.add(50)
    store.add(50, method="same")
    store.add(40, method="jt", recipe="jt", weights="2222222222")
    store.add(method="broken", failed="an error")
    store.add(50, method="alone", model="other", weights="3333333333")
    _, gains, counts, _ = store.read_tables("--baseline", "natural")
    assert gains["same"] == {"gaussian_noise": "+0.0 (+0.0, +0.0)"}
    assert gains["jt"]["gaussian_noise"].startswith("-10.0 (-14.")
    assert [row["gaussian_noise"] for row in counts.values()] == ["0 / 0", "0 / 20", "FAILED"]
    text = store.report("--baseline", "natural")
    assert "not adaptation alone: jt." in text and "because natural was not run" in text


def test_ambiguous_baseline_is_rejected(store):
    store.add(50)
    store.add(50, batch_size=1)
    assert "'natural (batch size 1)'" in store.report("--baseline", "natural", exit_code=1)
    assert len(store.read_tables("--baseline", "natural (batch size 1)")) == 3


def test_paired_ties_are_bold(store):
    for method, accuracy in ("far", 50), ("near", 69.5), ("best", 70):
        store.add(accuracy, method=method)
    assert [row["gaussian_noise"] for row in store.read_tables("--paired-ties")[0].values()] == [
        "50.0",
        "**69.5**",
        "**70.0**",
    ]
    assert store.read_tables()[0]["near"] == {"gaussian_noise": "69.5"}


def test_published_numbers_are_marked_unranked_and_only_on_request(store):
    for severity in range(1, 6):
        store.add(70, method="ttcp++", dataset="cifar10", model="resnet26", severity=severity)
        store.add(60, method="mine", dataset="cifar10", model="resnet26", severity=severity)
    assert "†" not in store.report()
    (table,) = store.read_tables("--published")
    assert table["1"] == {"ttcp++": "**70.0**", "ttcp++ † Sarkar 2022": "83.3† (-13.3)", "mine": "60.0"}
    assert (
        store.read_tables("--published", "--metric", "error")[0]["Mean 1–5"]["ttcp++ † Sarkar 2022"] == "21.1† (+8.9)"
    )
    assert "The corruptions here are generated" in store.report("--published")


def test_published_numbers_match_model_protocol_metric_and_stream(store):
    settings = {"method": "tent", "dataset": "cifar10-c", "model": "mine", "generated": False}
    for name in BENCHMARK:
        for change in {}, {"protocol": "multi-pass"}, {"stream": "continual"}:
            store.add(90, corruption=name, **settings | change)
    assert "--published with one of: wrn28-10" in store.report("--published")
    one_pass, multi_pass, continual = store.read_tables("--published", "resnet50", "--metric", "class-error")
    assert one_pass["tent † Tomar 2023"]["Mean of 15"] == "14.1† (-4.1)"
    assert one_pass["tent † Tomar 2023"]["fog"] == "not reported"
    assert multi_pass["tent † Tomar 2023"]["Mean of 15"] == "12.9† (-2.9)"
    assert list(continual) == ["tent"]


def test_diff_of_two_stores_lists_settings_effect_and_unpaired_cells(store, other_store):
    for severity in 1, 2:
        store.add(50, severity=severity)
        other_store.add(50, severity=severity)
        store.add(50, method="tent", severity=severity, parameters={"lr": 1})
        other_store.add(
            60,
            method="tent",
            severity=severity,
            parameters={"lr": 2},
            batch_size=7,
            run={"versions": {"torch": "3"}},
        )
    other_store.add(50, method="bn")
    same, changed, unpaired = store.invoke_cli("diff", store.directory, other_store.directory).split("\n\n")
    assert "No setting differs." in same and "0 of 400 predictions differ" in same
    assert [line.strip() for line in changed.splitlines()[1:5]] == [
        "parameters.lr: 1 -> 2",
        "batch_size: 20 -> 7",
        "versions.torch: 2 -> 3",
        "Accuracy (%): 50.0 -> 60.0",
    ]
    assert "200 base images" in changed and "+10.0 (+" in changed and "40 fixed, 0 broken" in changed
    assert "1 cell of B\n  bn on digits" in unpaired


def test_diff_of_two_cells_by_key_or_file(store):
    old_cell = store.add(50)
    new_cell = store.add(100, method_code="py3.11-b")
    smaller = store.add(100, n=100, seed=1)
    relabeled = store.add(50, data="e", rows={"label": np.zeros(200, int)})

    def run_diff(other):
        return store.invoke_cli("diff", old_cell.key[:8], store.get_cell_path(other), "--results", store.directory)

    assert "method_code: py3.11-a -> py3.11-b" in run_diff(new_cell)
    assert "n: 200 -> 100" in run_diff(smaller) and "0 of 100 predictions differ" in run_diff(smaller)
    assert "No paired effect" in run_diff(relabeled)
    assert "not a directory, a file or the key" in store.invoke_cli("diff", store.directory, "nowhere", exit_code=1)


def test_value_of_unstated_severity_is_compared_with_the_mean_only(store):
    for severity in range(1, 6):
        store.add(80, method="augmix", dataset="cifar10", model="wrn40-2", severity=severity)
    (table,) = store.read_tables("--published")
    assert table["5"]["augmix † Sarkar 2022"] == "not reported"
    assert "†" in table["Mean 1–5"]["augmix † Sarkar 2022"]
    assert "states no severity" in store.report("--published")
