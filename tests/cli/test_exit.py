"""`bench run` prints nothing after its table when the interpreter exits."""

import subprocess
import sys

import pytest
from workspace import format_flags

pytest.importorskip("triton")
COMMAND = """
import sys
{prelude}
from bench.cli import main
try:
    main()
finally:
    print("Triton is imported:", "triton" in sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("prelude", "methods", "imports_triton"),
    [
        ("", "natural", False),
        ("", "tent", True),  # torch's optimizers import it, after the collector was frozen
        ("import triton", "natural", True),  # its objects are then among the frozen ones
    ],
)
def test_no_leak_report_follows_the_table(workspace, prelude, methods, imports_triton):
    arguments = [
        sys.executable,
        "-c",
        COMMAND.format(prelude=prelude),
        "run",
        *format_flags(**workspace.build_options(methods)),
    ]
    process = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert process.returncode == 0 and methods in process.stdout, process.stderr
    assert process.stderr.endswith(f"Triton is imported: {imports_triton}\n")
