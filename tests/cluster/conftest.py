import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from anchorcomp.cluster import slurm

ROOT = Path(__file__).parents[2]
TOY_DIRECTORY = Path(__file__).parent / "toy"
TOY_ARGUMENTS = ["base=small", "evaluate.judge=skyline"]
# The body of each mock Slurm command. All of them first append their arguments to <command>.calls.
MOCK_COMMANDS = {
    "sinfo": 'echo "batch*|1|gpu:a100:1|8|32000|1-00:00:00|2|up"',
    "sbatch": 'echo "Submitted batch job $$"',
    "squeue": "",
    "scontrol": "",
    "scancel": "",
}


class Experiment:
    """Runs commands as subprocesses on an experiment whose path contains shell metacharacters."""

    timeout_seconds = 240

    def __init__(self, parent_directory, arguments, environment):
        self.directory = parent_directory / "Ann's #1 lab $HOME"
        self.directory.mkdir()
        self.output_directory = self.directory / "my run"
        self.mock_directory = parent_directory / "bin"
        self.arguments = [*arguments, f"out={self.output_directory}"]
        self.environment = os.environ | environment
        self.processes = []

    def start_command(self, command, *arguments):
        """`command` is an anchorcomp command or the path of a script in the repository."""
        program = [str(ROOT / command)] if command.endswith(".py") else ["-m", "anchorcomp", command]
        return self.start_process(sys.executable, *program, *self.arguments, *arguments)

    def start_process(self, *command):
        process = subprocess.Popen(
            command,
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def wait_for_exit(self, process, exit_code=0):
        """Return the output of `process`. `exit_code=None` accepts any."""
        output, _ = process.communicate(timeout=self.timeout_seconds)
        assert exit_code is None or process.returncode == exit_code, output
        return output

    def run_command(self, command, *arguments, exit_code=0):
        return self.wait_for_exit(self.start_command(command, *arguments), exit_code)

    def get_status(self, exit_code=None):
        """Return the output of `status` with its column padding removed."""
        lines = self.run_command("status", exit_code=exit_code).splitlines()
        return "\n".join(" ".join(line.split()) for line in lines)

    def inject_faults(self, *names):
        for name in names:
            (self.directory / name).touch()

    def clear_faults(self, *names):
        for name in names:
            (self.directory / name).unlink()

    def read_events(self, task=None, event="started"):
        path = self.directory / "events.jsonl"
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [row for row in rows if task in (None, row["task"]) and row["event"] == event]

    def list_started_tasks(self):
        return sorted(row["task"] for row in self.read_events())

    def wait_until(self, predicate):
        deadline = time.monotonic() + self.timeout_seconds
        while not (result := predicate()):
            assert time.monotonic() < deadline, self.get_status()
            time.sleep(0.1)
        return result

    def list_job_directories(self, stage="*"):
        return list(self.output_directory.glob(f"orders/*.anchorcomp-{stage}-*"))

    def list_jobs(self):
        return slurm.read_queue([path.name for path in self.list_job_directories()])

    def write_site(self, text=""):
        """Request small jobs, so that the tasks of an array run concurrently."""
        path = self.directory / "site.yaml"
        path.write_text(f"cpu.cpus: 1\ncpu.memory_gb: 1\ngpu.cpus: 1\ngpu.memory_gb: 1\n{text}")
        self.arguments.append(f"site={path}")

    def mock_commands(self, **bodies):
        """Put shell scripts named after Slurm's commands on PATH. `bodies` overrides MOCK_COMMANDS."""
        self.mock_directory.mkdir(exist_ok=True)
        for name, body in (MOCK_COMMANDS | bodies).items():
            path = self.mock_directory / name
            path.write_text(f'#!/bin/bash\necho "[$SLURM_CLUSTERS] $*" >> "$0.calls"\n{body}\n')
            path.chmod(0o755)
        self.environment.pop("SLURM_CONF", None)
        self.environment["PATH"] = f"{self.mock_directory}:{os.environ['PATH']}"

    def read_calls(self, name):
        """Return "[cluster] arguments" for each call of the mock command `name`."""
        path = self.mock_directory / f"{name}.calls"
        return path.read_text().splitlines() if path.exists() else []

    def kill_processes(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


@pytest.fixture
def create_experiment(tmp_path_factory):
    experiments = []

    def create(arguments=None, *, on_slurm):
        """Use the toy stages, unless `arguments` describe a real experiment."""
        directory = tmp_path_factory.mktemp("experiment")
        environment = {"PYTHONPATH": str(ROOT) if arguments else f"{TOY_DIRECTORY}:{ROOT}"}
        if not on_slurm:
            environment["SLURM_CONF"] = str(directory / "missing.conf")
        experiment = Experiment(directory, arguments or TOY_ARGUMENTS, environment)
        experiments.append((experiment, on_slurm))
        return experiment

    yield create
    for experiment, on_slurm in experiments:
        experiment.kill_processes()
        if on_slurm and (jobs := experiment.list_jobs()):
            slurm.run_command("scancel", "--quiet", *{job.array_id for job in jobs})


@pytest.fixture
def experiment(create_experiment):
    """A toy experiment on a machine without Slurm."""
    return create_experiment(on_slurm=False)
