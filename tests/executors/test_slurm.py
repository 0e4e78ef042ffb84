"""Test the states of SLURM jobs and the environment of sbatch against mocks, in which sacct always fails."""

import json
import os

import pytest
import torch

import bench
from bench.executors import slurm
from bench.executors.task_queue import TaskQueue
from bench.executors.worker import WorkerSpec


@pytest.fixture
def submit_job(fake_slurm, tmp_path, monkeypatch):
    """A function that submits a job which never starts, and returns its future. Every poll queries squeue."""
    monkeypatch.setattr(slurm, "SQUEUE_INTERVAL_SECONDS", 0)
    with slurm.open_launcher({"partition": "full"}, torch.device("cpu"), tmp_path / "jobs") as launch_workers:
        yield lambda: launch_workers([WorkerSpec(TaskQueue(tmp_path), 1, "cpu")])[0]


def test_only_final_states_finish_a_job(submit_job, fake_slurm):
    future = submit_job()
    for state in "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "REQUEUED", "COMPLETING":
        (fake_slurm / "queue").write_text(f"{future.job.job_id} {state}\n1 FAILED\n")
        assert not future.done(), state
    for state in "PREEMPTED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "CANCELLED":
        (fake_slurm / "queue").write_text(f"{future.job.job_id} {state}\n")
        assert future.done() and state in future.result()


def test_a_job_that_slurm_has_purged_is_finished(submit_job, fake_slurm):
    future = submit_job()
    (fake_slurm / "queue").write_text("")
    assert future.done() and "UNKNOWN" in future.result()


def test_squeue_may_fail_temporarily_but_not_permanently(submit_job, fake_slurm, monkeypatch):
    monkeypatch.setattr(slurm, "MAX_SQUEUE_FAILURES", 2)
    future, trigger = submit_job(), fake_slurm / "squeue-fails"
    for _ in range(2):
        trigger.touch()
        assert not future.done()
        trigger.unlink()
        assert not future.done()
    trigger.touch()
    assert not future.done()
    with pytest.raises(bench.BenchError, match="squeue failed 2 times in a row"):
        future.done()


def test_the_variables_of_an_enclosing_job_do_not_reach_sbatch(submit_job, fake_slurm, monkeypatch):
    hidden_names = {"SLURM_JOB_ID", "SLURM_MEM_PER_NODE", "SLURM_CPU_BIND", "SLURMD_NODENAME", "SRUN_CPUS_PER_TASK"}
    passed_names = {"SLURM_CONF", "SBATCH_ACCOUNT"}
    for name in hidden_names | passed_names:
        monkeypatch.setenv(name, "1")
    submit_job()
    assert set(json.loads((fake_slurm / "variables.json").read_text())) & (hidden_names | passed_names) == passed_names
    assert hidden_names <= os.environ.keys()


def test_preempted_jobs_are_replaced_and_cannot_hang_the_run(workspace, fake_slurm, monkeypatch):
    def preempt_jobs(*_):
        queue_path = fake_slurm / "queue"
        queue_path.write_text(queue_path.read_text().replace("RUNNING", "PREEMPTED"))
        return []

    monkeypatch.setattr(slurm, "SQUEUE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(TaskQueue, "pop_tasks", preempt_jobs)
    with pytest.raises(bench.BenchError, match=r"do not start\. The SLURM job \d+ ended with the state PREEMPTED"):
        workspace.run_sweep("bn", executor="slurm", slurm="partition=full")
    assert len(list(fake_slurm.glob("*.sh"))) == 3
