"""Stop signals, delivered to the process that Slurm started (proctrack/cgroup) or to all (linuxproc)."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from anchorcomp.cluster.signals import interrupt_on_signals
from anchorcomp.utils.errors import Interrupted

ROOT = Path(__file__).parents[2]
JOB_ENVIRONMENT = {"SLURM_JOB_ID": "7", "SLURM_NODEID": "0", "SUBMITIT_EXECUTOR": "slurm"}


def start_supervisor(experiment, stage, *arguments, job_reason="None"):
    """Submit `stage` to a mock Slurm and start its first task as srun would."""
    experiment.mock_commands(scontrol=f"echo JobId=7 Reason={job_reason}")
    if stage == "train":
        experiment.run_command("extract", "--local")
    experiment.run_command(stage, *arguments)
    experiment.environment |= JOB_ENVIRONMENT
    spec_path = experiment.list_job_directories(stage)[0] / "order.json"
    return experiment.start_process(sys.executable, "-m", "anchorcomp.cluster.supervisor", spec_path, "3")


def send_signal(process, signal_number, *, to_descendants=False):
    descendants = psutil.Process(process.pid).children(recursive=True) if to_descendants else []
    for target in (process, *descendants):
        with suppress(psutil.NoSuchProcess):
            target.send_signal(signal_number)


@pytest.mark.parametrize(
    ("rank_count", "signal_number", "job_reason", "to_descendants", "expects_requeue"),
    [
        pytest.param(1, signal.SIGUSR2, "None", False, True, id="warning"),
        pytest.param(1, signal.SIGTERM, "None", False, False, id="scancel"),
        pytest.param(1, signal.SIGTERM, "TimeLimit", False, True, id="time-limit"),
        pytest.param(1, signal.SIGUSR2, "None", True, True, id="warning-to-all"),
        pytest.param(2, signal.SIGUSR2, "None", False, True, id="warning-two-ranks"),
        pytest.param(2, signal.SIGTERM, "None", False, False, id="scancel-two-ranks"),
    ],
)
def test_every_rank_saves_and_only_the_time_limit_requeues(
    experiment, rank_count, signal_number, job_reason, to_descendants, expects_requeue
):
    experiment.inject_faults("train-mixed.block")
    supervisor = start_supervisor(experiment, "train", f"train.processes={rank_count}", job_reason=job_reason)
    experiment.wait_until(lambda: len(experiment.read_events("train-mixed")) == rank_count)
    send_signal(supervisor, signal_number, to_descendants=to_descendants)
    experiment.wait_for_exit(supervisor, exit_code=1)
    assert {row["rank"] for row in experiment.read_events("train-mixed", "saved")} == set(range(rank_count))
    assert ("[] requeue 7" in experiment.read_calls("scontrol")) == expects_requeue
    assert "train mixed stopped" in experiment.get_status(exit_code=0)


def test_a_warning_that_arrives_while_the_worker_starts_is_not_lost(experiment):
    experiment.inject_faults("extract-0.block")
    supervisor = start_supervisor(experiment, "extract")
    experiment.wait_until(psutil.Process(supervisor.pid).children)
    send_signal(supervisor, signal.SIGUSR2)
    experiment.wait_for_exit(supervisor, exit_code=1)
    assert experiment.read_calls("scontrol") == ["[] requeue 7"]


def test_a_duplicate_signal_does_not_interrupt_the_cleanup():
    with pytest.raises(Interrupted), interrupt_on_signals():
        try:
            raise Interrupted("saved")
        finally:
            signal.raise_signal(signal.SIGUSR2)
    with pytest.raises(KeyboardInterrupt), interrupt_on_signals():
        signal.raise_signal(signal.SIGUSR2)


def test_the_training_template_saves_on_the_warning_that_it_requests(experiment):
    template = ROOT / "slurm" / "templates" / "train.sbatch"
    assert "#SBATCH --signal=B:TERM@" in template.read_text()
    experiment.run_command("extract")
    experiment.inject_faults("train-mixed.block")
    (experiment.directory / "jobs").symlink_to(ROOT / "jobs")
    path_variable = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    experiment.environment |= {"SLURM_CPUS_PER_TASK": "1", "PATH": path_variable}
    batch_script = experiment.start_process("bash", template, *experiment.arguments)
    experiment.wait_until(lambda: experiment.read_events("train-mixed"))
    send_signal(batch_script, signal.SIGTERM)
    experiment.wait_for_exit(batch_script, exit_code=75)
    assert experiment.read_events("train-mixed", "saved")
