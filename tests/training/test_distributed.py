"""Real training on two CPU processes: on one machine, under DeepSpeed, and on two nodes."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from anchorcomp.steering.serialization import read_adapter
from anchorcomp.utils.errors import Interrupted
from tests.training.test_adapter import SignallingProgress, requires_cpu

ROOT = Path(__file__).parents[2]
ADAPTER = "adapters/mixed-placed"
# Runs in every process of a job, and sends SIGTERM to rank 1 during the step STOP_AT.
PROBE = """
import os, signal
if os.environ.get("RANK") == "1":
    from anchorcomp.training.trainer import OptimizationConfig
    compute_learning_rate = OptimizationConfig.compute_learning_rate

    def signal_once(config, step):
        if step == int(os.environ["STOP_AT"]):
            os.kill(os.getpid(), signal.SIGTERM)
        return compute_learning_rate(config, step)

    OptimizationConfig.compute_learning_rate = signal_once
"""


def copy_without_adapters(trained, out):
    return shutil.copytree(
        trained.output_directory, out, ignore=shutil.ignore_patterns("adapters", "mixed-*")
    )


@pytest.fixture
def run_training(trained, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PROBE)

    def run_job(name, *arguments, stop_at=0, launcher=(sys.executable, ROOT / "launch/train.py")):
        out = tmp_path / name
        if not out.exists():
            copy_without_adapters(trained, out)
        environment = {
            "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": "",
            "STOP_AT": str(stop_at),
        }
        command = [*launcher, *tiny, f"out={out}", *arguments]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert (result.returncode == 0) == (not stop_at), result.stderr
        return (out / "logs/train/mixed-placed.log").read_text()

    return run_job


def assert_same_adapter(actual_directory, expected_directory):
    actual, expected = map(read_flat_weights, (actual_directory, expected_directory))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def read_flat_weights(directory):
    return torch.cat([tensor.flatten() for _, tensor in sorted(read_adapter(directory / ADAPTER)[1].items())])


@requires_cpu
@pytest.mark.parametrize("deepspeed", [False, True])
def test_two_processes_stop_resume_and_match_one_process(run_training, trained, tmp_path, deepspeed):
    if deepspeed and not find_spec("deepspeed"):  # importing it takes seconds
        pytest.skip("needs deepspeed")
    arguments = ["--local", "train.processes=2", "train.micro_batch=1", f"train.deepspeed={deepspeed}"]
    run_training("two", *arguments, stop_at=3)
    saved = [
        path for path in (tmp_path / "two").glob("training/mixed-*/checkpoints/*/**/*") if path.is_file()
    ]
    names = b"".join(path.read_bytes() for path in saved if path.suffix == ".safetensors")
    assert saved and b"conv_in" not in names
    if deepspeed:
        states = torch.load(next(path for path in saved if "model_states" in path.name), weights_only=False)
        assert not [name for name in states["module"] if "conv_in" in name]
    if not deepspeed:  # resumes under a manual launch
        launch = ["accelerate", "launch", "--config_file", ROOT / "slurm/accelerate.yaml"]
        launch += ["--num_machines=1", "--num_processes=2", "--main_process_port=0", ROOT / "jobs/train.py"]
        assert "Resuming from step 3." in run_training("two", *arguments[1:], launcher=launch)
    else:
        assert "Resuming from step 3." in run_training("two", *arguments)
    assert_same_adapter(tmp_path / "two", trained.output_directory)


@pytest.mark.slurm
@requires_cpu
def test_two_nodes_resume_and_stop_a_run_of_one_process(
    cluster, run_training, run_stages, trained, tiny, tmp_path, capsys
):
    out = copy_without_adapters(trained, tmp_path / "two")
    with pytest.raises(Interrupted):
        run_stages("train", *tiny, f"out={out}", progress=SignallingProgress("steps", 2))
    site = tmp_path / "site.yaml"
    site.write_text("gpu_option: none\nrequeues: 0\ngpu: {cpus: 1, memory_gb: 1}")
    arguments = ["--wait", "--partition=urgent", f"site={site}", "train.nodes=2"]
    assert "Resuming from step 2." in run_training("two", *arguments, stop_at=5)
    run_stages("train", *tiny, f"out={out}", "train.nodes=1")
    assert "Resuming from step 5." in capsys.readouterr().err
    assert_same_adapter(out, trained.output_directory)
