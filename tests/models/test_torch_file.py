import pickle
import tarfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.models.torch_file import read_torch_file
from bench.models.weights import read_weights
from bench.utils.errors import BenchError

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16]
DTYPES += [torch.int8, torch.uint8, torch.bool]
both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


class AttributeDict(dict):
    pass


class MarkerWriter:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def save_file(content, path, is_zip=False, **options):
    torch.save(content, path, _use_new_zipfile_serialization=is_zip, **options)
    return path


@both_formats
@pytest.mark.parametrize("dtype", DTYPES)
@given(shape=st.lists(st.integers(0, 4), max_size=3), protocol=st.integers(2, 5))
def test_tensors_and_views_round_trip(dtype, is_zip, tmp_path_factory, shape, protocol):
    tensor = (3 * torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))).floor().to(dtype)
    expected = {"base": tensor, "offset": tensor[2], "strided": tensor[::2], "transposed": tensor.transpose(0, -1)}
    path = save_file(expected, tmp_path_factory.mktemp("legacy") / "model.pt", is_zip, pickle_protocol=protocol)
    torch.testing.assert_close(read_torch_file(path), expected, rtol=0, atol=0, check_stride=True)


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_weights_load_beside_any_other_objects(is_zip, protocol, tmp_path):
    layer = torch.nn.Linear(2, 3)
    layer.bias.no_decay = True
    statistic = torch.ones(2)
    statistic.unit = "pixels"
    expected = dict(layer.named_parameters()) | {"statistic": statistic}
    content = AttributeDict(
        state_dict=expected,
        best_accuracy=np.mean([0.90, 0.92]),
        history=defaultdict(list, {np.int64(1): [np.arange(3.0), b"\xff", HTTPStatus.OK]}),
        args=Namespace(output=tmp_path, data=PureWindowsPath("C:/data"), device=torch.device("cuda", 1), tags={"a"}),
        config=SimpleNamespace(shape=torch.Size([3, 2]), dtype=torch.float16, milestones=Counter([100, 150])),
        criterion=torch.nn.CrossEntropyLoss(torch.ones(3)),
        rng_state=np.random.default_rng(0),
    )
    actual = read_weights(save_file(content, tmp_path / "model.pt", is_zip, pickle_protocol=protocol))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both_formats
def test_pickled_code_beside_the_weights_never_runs(is_zip, tmp_path):
    content = {"state_dict": {"weight": torch.ones(2)}, "callback": MarkerWriter(tmp_path / "marker")}
    assert read_weights(save_file(content, tmp_path / "model.pt", is_zip))["weight"].tolist() == [1, 1]
    assert not (tmp_path / "marker").exists()


def test_a_file_saved_from_a_gpu_loads_on_the_cpu(tmp_path):
    path = save_file(OrderedDict(weight=torch.arange(3.0)), tmp_path / "model.pt")
    cpu_tag, gpu_tag = b"X\x03\0\0\0cpu", b"U\x06cuda:1"  # The second is a Python 2 string.
    assert cpu_tag in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(cpu_tag, gpu_tag))
    assert read_torch_file(path)["weight"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("pickle_index", range(5))
def test_code_never_runs_in_any_of_the_five_pickles(pickle_index, tmp_path):
    pickles = [torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}, {}, []]
    pickles[pickle_index] = MarkerWriter(tmp_path / "marker")
    (tmp_path / "model.pt").write_bytes(b"".join(pickle.dumps(value, 2) for value in pickles))
    with pytest.raises(BenchError, match=r"arbitrary code|no state dict|Cannot read"):
        read_weights(tmp_path / "model.pt")
    assert not (tmp_path / "marker").exists()


@both_formats
@pytest.mark.parametrize("wrap_module", [lambda module: module, lambda module: {"model": module, "epoch": 3}])
def test_a_pickled_module_is_rejected(wrap_module, is_zip, tmp_path):
    with pytest.raises(BenchError, match=r"arbitrary code.*torch\.save\(model\.state_dict"):
        read_weights(save_file(wrap_module(torch.nn.Linear(2, 3)), tmp_path / "model.pt", is_zip))


def test_the_tar_format_is_named_in_the_error(tmp_path):
    with tarfile.open(tmp_path / "model.pt", "w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("sys_info"))
    with pytest.raises(BenchError, match="is a tar archive"):
        read_weights(tmp_path / "model.pt")


@both_formats
def test_every_truncation_is_rejected(is_zip, tmp_path):
    path = save_file({"weight": torch.ones(200), "bias": torch.ones(2)}, tmp_path / "model.pt", is_zip)
    content = path.read_bytes()
    for length in range(len(content) - 1, 0, -7):
        path.write_bytes(content[:length])
        with pytest.raises(BenchError, match="truncated"):
            read_weights(path)


def test_a_storage_without_data_is_rejected(tmp_path):
    path = save_file({"weight": torch.ones(2)}, tmp_path / "model.pt")
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b"\x80\x02]")] + pickle.dumps([], 2))  # Empty the list of storage keys.
    with pytest.raises(BenchError, match="no data for 1 storages"):
        read_torch_file(path)
