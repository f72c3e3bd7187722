"""The status of tasks that a changed sweep no longer plans."""

import pytest

from anchorcomp.cluster.job_spec import create_job_spec
from anchorcomp.cluster.locks import acquire_lock
from anchorcomp.cluster.status import print_status
from anchorcomp.cluster.task_files import Attempt, TaskFiles
from anchorcomp.config.loader import load_settings
from anchorcomp.stages import plan
from anchorcomp.stages.task import Step, Task


def create_step(name, *shards):
    return Step(name, tuple(Task("train", shard, "digest") for shard in shards))


@pytest.fixture
def settings(tmp_path, monkeypatch):
    step = create_step("train mixed-placed", "mixed-placed+seed=0")
    monkeypatch.setattr(plan, "plan_experiment", lambda *_: [step])
    return load_settings([f"out={tmp_path}"])


def write_spec(settings, step):
    spec = create_job_spec(settings, step, step.tasks, local=True)
    spec.write_files()
    return spec


@pytest.mark.parametrize(
    ("step_name", "shard", "is_listed"),
    [
        ("train mixed-placed", "mixed-placed+seed=1", False),
        ("train mixed-placed", "mixed-placed", False),
        ("train sweep", "mixed-paper+seed=1", False),
        ("train mixed-paper", "mixed-paper", True),
    ],
)
def test_failure_of_a_model_that_left_the_sweep_is_not_reported(settings, step_name, shard, is_listed):
    spec = write_spec(settings, create_step(step_name, shard))
    attempt = Attempt(digest="digest", order=spec.name, error="Training diverged")
    TaskFiles.from_task(settings.output_directory, spec.tasks[0]).write_attempt(attempt)
    assert print_status(settings) == is_listed


def test_queued_model_that_left_the_sweep_is_listed(settings, capsys):
    spec = write_spec(settings, create_step("train mixed-placed", "mixed-placed+seed=1"))
    with acquire_lock(spec.lock_path):
        print_status(settings)
    assert "train mixed-placed (earlier settings)  queued" in capsys.readouterr().out
