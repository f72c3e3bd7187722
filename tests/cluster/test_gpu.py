"""A task that was allocated a GPU must not fall back to CPUs."""

import os
import warnings
from types import SimpleNamespace

import pytest

from anchorcomp.cluster import gpu
from anchorcomp.cluster.diagnostics import Diagnostics, Severity
from anchorcomp.cluster.runner import TaskFailedError, run_task
from anchorcomp.config.loader import load_settings
from anchorcomp.stages import plan
from anchorcomp.stages.task import Task
from anchorcomp.utils.errors import UserError


def report_old_driver():
    warnings.warn("The NVIDIA driver on your system is too old (found version 12080).", stacklevel=1)
    return False


@pytest.fixture(autouse=True)
def mock_torch(monkeypatch, tmp_path):
    """A node whose driver is too old for torch, without Slurm, where stages do nothing."""
    mock_torch = SimpleNamespace(
        __version__="2.16.0",
        version=SimpleNamespace(cuda="13.2"),
        cuda=SimpleNamespace(is_available=report_old_driver),
    )
    monkeypatch.setitem(vars(gpu), "torch", mock_torch)
    monkeypatch.setattr(plan, "run_stage", lambda *_: [])
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 570.86.10\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    original_environment = os.environ.copy()
    for name in gpu.ALLOCATION_VARIABLES:
        os.environ.pop(name, None)
    os.environ["PATH"] = str(tmp_path)
    yield mock_torch
    os.environ.clear()  # run_task sets thread limits
    os.environ.update(original_environment)


def run_stage(tmp_path, stage, base):
    settings = load_settings([f"base={base}", f"out={tmp_path / 'out'}"])
    task = Task(stage, "all", "digest")
    run_task(settings, task, [])
    return task.is_done(settings.output_directory)


@pytest.mark.parametrize("variable", gpu.ALLOCATION_VARIABLES)
@pytest.mark.parametrize(("stage", "base"), [("encode", "some/model"), ("train", "small")])
def test_an_unusable_gpu_fails_the_task_and_names_the_versions(tmp_path, variable, stage, base):
    os.environ[variable] = "1"
    with pytest.raises(TaskFailedError, match=rf"{variable}=1.*driver 570\.86\.10.*CUDA 13\.2.*12080"):
        run_stage(tmp_path, stage, base)


def test_a_gpu_that_cannot_run_a_kernel_fails_the_check(mock_torch):
    def fail_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available")

    mock_torch.cuda.is_available, mock_torch.ones = (lambda: True), fail_kernel
    with pytest.raises(UserError, match="no kernel image"):
        gpu.check_gpu()


def test_tasks_without_a_gpu_allocation_or_without_gpu_work_run_on_cpus(tmp_path):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "SLURM_GPUS_ON_NODE": "0"}
    assert run_stage(tmp_path, "encode", "some/model")
    os.environ["SLURM_JOB_GPUS"] = "0"
    assert run_stage(tmp_path, "extract", "some/model")


def test_only_the_small_base_runs_on_a_node_without_a_driver(tmp_path):
    (tmp_path / "nvidia-smi").unlink()
    os.environ["SLURM_JOB_GPUS"] = "0"
    with pytest.raises(TaskFailedError, match="NVIDIA driver not found"):
        run_stage(tmp_path, "encode", "some/model")
    assert run_stage(tmp_path, "encode", "small")


@pytest.mark.parametrize(("allocation", "expected"), [("0", Severity.PROBLEM), ("", Severity.WARNING)])
def test_doctor_reports_the_unusable_gpu_of_this_machine(tmp_path, allocation, expected):
    os.environ["SLURM_JOB_GPUS"] = allocation
    results = Diagnostics(load_settings(["preset=demo", f"out={tmp_path / 'out'}"])).run_checks()
    [(severity, message)] = [result[1:] for result in results if result[0] == "gpu"]
    assert severity == expected and "driver 570.86.10" in message
