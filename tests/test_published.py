"""Reproduce published results whose data and weights are public. A case runs if its files are in BENCH_TEST_DATA."""

from dataclasses import dataclass, field, replace
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch

import bench
from bench.corruptions import BENCHMARK
from bench.models.architectures.classifiers import make_network

PUBLISHED = pd.read_csv(files("bench.report") / "published.csv", dtype={"severity": str})
IMAGE_COUNTS = {"cifar10-c": 10_000, "cifar100-c": 10_000, "imagenet-c": 50_000}
DIRECTORY_NAMES = {"cifar10-c": "CIFAR-10-C", "cifar100-c": "CIFAR-100-C", "imagenet-c": "ImageNet-C"}


@dataclass(frozen=True, kw_only=True)
class PublishedCase:
    source: str
    dataset: str
    published_model: str
    method: str
    model: str  # {weights} is replaced by the path of the weights file
    weights: str = ""  # relative to the data directory
    tolerance: float = 0.5  # percentage points of error rate
    options: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.source}-{self.dataset}-{self.published_model}-{self.method}"

    def get_published_errors(self):
        rows = PUBLISHED.query(
            "source == @self.source and dataset == @self.dataset and model == @self.published_model "
            "and method == @self.method and protocol in ('none', 'N-O') and severity == '5'"
        )
        return rows.set_index("corruption").value

    def list_missing_files(self, data_directory):
        dataset_directory = data_directory / DIRECTORY_NAMES[self.dataset]
        missing_paths = [
            f"{dataset_directory.name}/{name}"
            for name in BENCHMARK
            if not any(any(dataset_directory.glob(pattern)) for pattern in (f"{name}.npy", f"{name}/5", f"*/{name}/5"))
        ]
        return missing_paths + ([] if (data_directory / self.weights).exists() else [self.weights])

    def run(self, data_directory, results_directory, **overrides):
        model = self.model.format(weights=data_directory / self.weights)
        options = {"methods": self.method, "datasets": self.dataset, "models": model, **self.options, **overrides}
        return bench.run(**options, corruptions="all", severities=5, data_dir=data_directory, results=results_directory)

    def find_deviations(self, rows):
        """Return measured minus published error where it exceeds the tolerance. The classes are balanced."""
        errors = 100 * (rows.prediction != rows.label).groupby(rows.corruption.astype(str)).mean()
        errors["mean15"] = errors[list(BENCHMARK)].mean()
        differences = {name: round(errors[name] - value, 6) for name, value in self.get_published_errors().items()}
        return {name: difference for name, difference in differences.items() if abs(difference) > self.tolerance}


TENT_README = [
    PublishedCase(
        source="wang2021-readme",
        dataset="cifar10-c",
        published_model=published_model,
        method=method,
        model=f"robustbench:{name}",
        weights=f"models/cifar10/corruptions/{name}.pt",
        options={"order": "file", "batch_size": 200},
    )
    for published_model, name in [("wrn28-10", "Standard"), ("wrn40-2-augmix", "Hendrycks2020AugMix_WRN")]
    for method in ("natural", "bn", "tent")
]
TESLA_MODELS = {
    "cifar10-c": "resnet50-cifar@{weights}:mean=0.4914/0.4822/0.4465:std=0.2023/0.1994/0.2010",
    "cifar100-c": "resnet50-cifar@{weights}:mean=0.5071/0.4867/0.4408:std=0.2675/0.2565/0.2761",
    "imagenet-c": "timm:resnet50.tv_in1k",
}
# The TeSLA paper's other baselines are omitted, because its code release does not include their settings.
TESLA_PAPER = [
    PublishedCase(
        source="tomar2023",
        dataset=dataset,
        published_model="resnet50",
        model=model,
        weights=f"Source_classifiers/{dataset.removesuffix('-c')}/ckpt.pth" if "@" in model else "",
        **settings,
    )
    for dataset, model in TESLA_MODELS.items()
    for settings in [
        {"method": "natural"},
        {"method": "tesla", "tolerance": 1.0, "options": {"set": ["tesla.score=teacher-running"]}},
    ]
]
CASES = TENT_README + TESLA_PAPER


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_published_cells_are_reproduced(case, real_data, tmp_path):
    if missing_files := case.list_missing_files(real_data):
        pytest.skip(f"the released files are not on disk, such as {missing_files[0]}")
    rows = case.run(real_data, tmp_path)
    assert len(rows) == len(BENCHMARK) * IMAGE_COUNTS[case.dataset], "the dataset is incomplete"
    assert not case.find_deviations(rows)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_case_finds_its_published_cells(case):
    assert sorted(case.get_published_errors().index) == sorted(["mean15", *(BENCHMARK if case in TENT_README else [])])


def write_synthetic_files(case, data_directory, network, labels):
    """Write random images in the released layout, and weights that always predict class 0."""
    dataset_directory = data_directory / DIRECTORY_NAMES[case.dataset]
    dataset_directory.mkdir()
    np.save(dataset_directory / "labels.npy", np.array(labels * 5, np.uint8))
    for name in BENCHMARK:
        np.save(
            dataset_directory / f"{name}.npy",
            np.random.default_rng(0).integers(0, 256, (5 * len(labels), 32, 32, 3), "u1"),
        )
    network.fc.weight.data.zero_()
    network.fc.bias.data = 10.0 * (torch.arange(len(network.fc.bias)) == 0)
    assert case.list_missing_files(data_directory) == [case.weights]
    (data_directory / case.weights).parent.mkdir(parents=True)
    torch.save({"state_dict": network.state_dict()}, data_directory / case.weights)
    assert not case.list_missing_files(data_directory)


def test_only_differences_above_the_tolerance_are_deviations(tmp_path):
    case = next(case for case in TENT_README if (case.published_model, case.method) == ("wrn40-2-augmix", "natural"))
    assert len(case.list_missing_files(tmp_path)) == 16
    write_synthetic_files(case, tmp_path, make_network("wrn40-2", 10, 3, 32), labels=[0] * 6 + [1])
    rows = case.run(tmp_path, tmp_path / "results")
    deviations = case.find_deviations(rows)  # every error is 14.29, and three published ones are 14.2, 14.7 and 14.7
    assert {*BENCHMARK} - deviations.keys() == {"snow", "elastic_transform", "jpeg_compression"}
    assert deviations["mean15"] == pytest.approx(100 / 7 - 18.3)
    assert not replace(case, tolerance=30).find_deviations(rows)


def test_tesla_checkpoint_layout_and_settings_are_accepted(tmp_path):
    case = next(case for case in TESLA_PAPER if (case.dataset, case.method) == ("cifar100-c", "tesla"))
    write_synthetic_files(case, tmp_path, make_network("resnet50-cifar", 100, 3, 32), labels=[0, 1])
    assert case.run(tmp_path, tmp_path / "results", dry_run=True).empty
