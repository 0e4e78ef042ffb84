"""`bench doctor`."""

import re

import pytest
import torch
from click.testing import CliRunner

from bench.cli import main
from bench.diagnostics import doctor


def run_doctor(device="cpu"):
    """Return the command's result, and the status of each check by its title."""
    result = CliRunner().invoke(main, ["doctor", "--device", device], catch_exceptions=False)
    return result, dict(re.findall(r"^\S+ +(.+?) +(ok|skipped|MISMATCH|ERROR) ", result.stdout, re.MULTILINE))


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_all_fast_paths_of_the_device_agree(device):
    result, statuses = run_doctor(device)
    assert result.exit_code == 0, result.output
    assert re.search(rf"^torch +{re.escape(torch.__version__.partition('+')[0])}", result.stdout, re.MULTILINE)
    assert re.search(r"^fp32 +supported", result.stdout, re.MULTILINE)
    assert statuses["adam"] == statuses["add, lerp and norm"] == "ok"
    for title in ("GroupNorm + ReLU, bf16", "Winograd convolution, fp32", "BatchNorm + ReLU, train mode, fp32"):
        assert statuses[title] == ("ok" if device == "cpu" else "skipped")
    assert statuses["recovery from a failed capture"] == ("skipped" if device == "cpu" else "ok")


@pytest.mark.parametrize(
    ("replacement", "expected_status"),
    [
        (lambda *_: None, "MISMATCH"),
        (lambda tensors, *_: tensors[1].fill_(torch.nan), "MISMATCH"),
        (lambda *_: 1 / 0, "ERROR"),
    ],
)
def test_a_faulty_path_fails_only_its_check(replacement, expected_status, monkeypatch):
    monkeypatch.setattr(torch, "_foreach_lerp_", replacement)
    result, statuses = run_doctor()
    assert result.exit_code == 1 and "1 of the checks failed on cpu" in result.stderr
    assert statuses["add, lerp and norm"] == expected_status and statuses["GroupNorm + ReLU, fp32"] == "ok"


def test_a_disabled_path_is_not_reported_as_agreeing(monkeypatch):
    monkeypatch.delattr("torch._C._len_torch_dispatch_stack")
    check = next(check for check in doctor.list_checks(torch.device("cpu")) if check.title == "GroupNorm + ReLU, fp32")
    monkeypatch.setattr(doctor, "list_checks", lambda device: [check])
    result, statuses = run_doctor()
    assert result.exit_code == 0 and statuses == {"GroupNorm + ReLU, fp32": "skipped"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the first test runs these checks on the GPU")
def test_triton_checks_pass_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(doctor, "supports_triton", lambda device: True)
    checks = [check for check in doctor.list_checks(torch.device("cpu")) if check.path_name == "triton"]
    fp32_checks = [check for check in checks if "fp32" in check.title]  # the interpreter has no bf16
    monkeypatch.setattr(doctor, "list_checks", lambda device: fp32_checks)
    result, statuses = run_doctor()
    assert list(statuses.values()) == ["ok"] * 4, result.output
