"""Test the layout `datasets`, and the published values for CLIP and for continual streams."""

import pytest

CLIP = {"model": "clip:ViT-B-16", "corruption": "clean", "severity": 0, "generated": False}


def test_mean_is_unweighted_ranked_and_varies_over_seeds(store):
    accuracies = {"natural": [(50, 50), (70, 70)], "tent": [(40, 44), (70, 78)], "bn": [(90, 90), (60, None)]}
    for method, by_dataset in accuracies.items():
        for (dataset, n), by_seed in zip([("small", 100), ("large", 400)], by_dataset, strict=True):
            for seed, accuracy in enumerate(by_seed):
                store.add(accuracy, method=method, dataset=dataset, n=n, seed=seed)
    flags = "--layout", "datasets", "--datasets", "small,large"
    (table,) = store.read_tables(*flags)
    assert "small: n = 100, generated corruptions. large: n = 400" in store.report(*flags)
    assert list(table["tent"]) == ["small", "large", "Mean of 2"]
    assert {method: row["Mean of 2"] for method, row in table.items()} == {
        "natural": "**60.0 ± 0.0**",
        "tent": "58.0 ± 4.2↓",
        "bn": "missing",
    }


def test_datasets_with_different_seeds_and_shifts_have_a_mean_without_deviation(store):
    for seed, accuracy in enumerate([40, 60]):
        store.add(accuracy, dataset="first", seed=seed)
    for corruption, accuracy in ("fog", 10), ("snow", 30), ("clean", 90):
        store.add(accuracy, dataset="second", corruption=corruption, severity=5 * (corruption != "clean"))
    (table,) = store.read_tables("--layout", "datasets")
    assert table == {"natural": {"first": "50.0 ± 14.1", "second": "20.0", "Mean of 2": "35.0"}}
    assert "first covers gaussian_noise 5." in store.report("--layout", "datasets")


def test_models_are_never_averaged_and_gains_get_no_mean(store):
    for dataset, model in ("a", "lenet"), ("b", "lenet"), ("b", "resnet"):
        store.add(50, dataset=dataset, data=dataset, model=model, weights=model)
        store.add(60, dataset=dataset, data=dataset, model=model, weights=model, method="tent")
    tables = store.read_tables("--layout", "datasets", "--baseline", "natural")
    assert [list(table["tent"]) for table in tables] == [["a", "b", "Mean of 2"], *[["a", "b"]] * 2, *[["b"]] * 3]
    error = store.report("--layout", "datasets", "--column-groups", "model", exit_code=1)
    assert "cannot be combined with --column-groups model" in error


def test_named_means_need_all_their_datasets_and_cover_published_rows(store, tmp_path):
    for dataset, accuracy in ("imagenet", 70), ("imagenet-a", 50), ("imagenet-r:source=val", 72), ("office-home", 80):
        store.add(accuracy, dataset=dataset, data=dataset, **CLIP)
    preset = tmp_path / "mine.toml"
    preset.write_text(
        '[report]\nlayout = "datasets"\npublished = true\n[report.means]\n'
        'OOD = ["imagenet-a", "imagenet-r:source=val"]\nOther = ["imagenet", "office-home"]\nFG = ["imagenet", "dtd"]'
    )
    (table,) = store.read_tables("--preset", preset)
    assert [(row["OOD"], row["Other"]) for row in table.values()] == [
        ("61.0", "75.0"),
        *[("60.9† (+0.1)", "not reported")] * 2,  # (47.87 + 73.98) / 2 in both sources
    ]
    assert "FG is omitted, because the table has no column for dtd." in store.report("--preset", preset)


@pytest.mark.parametrize("model", ["clip:ViT-B-16:templates=ensemble", "clip:hf-hub:timm/ViT-B-16-SigLIP"])
def test_published_clip_values_need_the_same_model_and_templates(store, model):
    store.add(50, **CLIP | {"dataset": "imagenet-a", "model": model})
    assert "No published value matches" in store.report("--published")


@pytest.mark.parametrize(
    ("dataset", "stream", "names", "is_matched"),
    [
        ("imagenet-c-5k:resize=256", "continual", ["gaussian_noise", "shot_noise"], True),
        ("imagenet-c-5k:resize=256", "continual", ["shot_noise", "gaussian_noise"], False),
        ("imagenet-c-5k:resize=256", "reset", ["shot_noise"], False),
        ("imagenet-c-5k", "continual", ["gaussian_noise", "shot_noise"], False),
    ],
)
def test_continual_values_need_the_same_stream_and_preprocessing(store, dataset, stream, names, is_matched):
    model = "timm:vit_base_patch16_224.augreg_in21k_ft_in1k:mean=0:std=1"
    shifts = [[name, 5] for name in names] if names[1:] else []
    cell = {"dataset": dataset, "model": model, "stream": stream, "shifts": shifts}
    store.add(method="tent", corruption="various" if shifts else names[0], **cell)
    assert ("48.9†" in store.report("--published", "--metric", "error")) == is_matched
