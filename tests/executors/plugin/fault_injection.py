"""Inject a fault into a running cell. A trigger file in the working directory selects the fault."""

import os
import time
from pathlib import Path

import psutil


def inject_fault():
    if Path("always-crash").exists():
        print("last output")
        os._exit(7)
    if _claim_trigger("raise"):
        raise ValueError("injected fault")
    if _claim_trigger("exit-zero"):
        os._exit(0)
    if _claim_trigger("kill-worker"):
        psutil.Process().kill()
    if _claim_trigger("kill-supervisor"):
        psutil.Process().parent().kill()
        time.sleep(600)
    if _claim_trigger("hang"):
        time.sleep(600)


def _claim_trigger(name):
    """Return whether this process claimed the trigger. Its file gets the process ID as a suffix, so it fires once."""
    try:
        Path(name).rename(f"{name}.{os.getpid()}")
    except FileNotFoundError:
        return False
    return True
