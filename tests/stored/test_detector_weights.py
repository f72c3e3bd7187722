"""Finished experiments after a release that ships other weights of the `skyline` detector."""

import shutil
from pathlib import Path

import pytest

from anchorcomp.config.loader import load_settings
from anchorcomp.detectors import registry
from anchorcomp.stages import plan


@pytest.fixture
def experiment_directory(tmp_path, monkeypatch):
    (weights_path := tmp_path / "skyline.onnx").write_bytes(b"retrained")
    monkeypatch.setitem(registry.PACKAGED_WEIGHTS, "skyline", weights_path)
    registry.compute_detector_digest.cache_clear()
    source = Path(__file__).parent / "version-0.2.0/experiment"
    yield shutil.copytree(source, tmp_path / "experiment", copy_function=shutil.copyfile)
    registry.compute_detector_digest.cache_clear()


def list_pending_tasks(out, *arguments):
    steps = plan.plan_experiment(load_settings([f"out={out}", *arguments]))
    return [task for step in steps for task in step.tasks if not task.is_done(out)]


def test_a_finished_experiment_stays_finished_until_its_revision_is_raised(experiment_directory):
    (report_task,) = list_pending_tasks(experiment_directory)
    assert (report_task.stage, report_task.args["evaluator"]) == ("report", "skyline-1-bbb76f6ac83d")
    stages = {task.stage for task in list_pending_tasks(experiment_directory, "extract.revision=1")}
    assert stages >= {"extract", "train", "evaluate"}


def test_one_missing_score_rescores_every_image_and_trains_nothing(experiment_directory):
    stamp_paths = list(experiment_directory.glob("stamps/evaluate/*.json"))
    stamp_paths[0].unlink()
    tasks = list_pending_tasks(experiment_directory)
    assert {task.stage for task in tasks} == {"evaluate", "refine_score", "report"}
    assert sum(task.stage == "evaluate" for task in tasks) == len(stamp_paths)
