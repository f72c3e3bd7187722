"""The commands on a machine without Slurm, with the toy stages."""

import os
import signal
import stat
from pathlib import Path

import pytest

from anchorcomp.cluster import locks
from anchorcomp.cluster.environment import THREAD_VARIABLES, compute_thread_limits
from anchorcomp.cluster.local import run_manual_job
from anchorcomp.config.loader import load_settings
from anchorcomp.utils.errors import UserError

EXTRACTION_TASKS = ["anchors-anchors", "extract-0", "extract-1", "extract-2"]
ALL_TASKS = [*EXTRACTION_TASKS, "generate-0", "generate-1", "train-mixed"]


def test_all_runs_each_task_once_in_one_process_and_a_rerun_does_nothing(experiment):
    output = experiment.run_command("launch/all.py", "--partition", "cpu")
    assert output.count("run on this machine") == 1
    assert f"Done: {experiment.output_directory / 'report' / 'index.html'}" in output
    assert "Nothing to do" in experiment.run_command("all")
    assert experiment.list_started_tasks() == ALL_TASKS
    assert len({row["pid"] for row in experiment.read_events()}) == 1
    assert "3/10 steps" in (experiment.output_directory / "logs" / "extract" / "1.log").read_text()
    assert "extract 3 done\nanchors done" in experiment.get_status()


def test_a_missing_dependency_is_rejected_with_its_command_and_nothing_is_written(experiment):
    output = experiment.run_command("launch/train.py", "category=desert", exit_code=1)
    assert "anchorcomp extract base=small" in output and "category=desert" in output
    assert not experiment.output_directory.exists()


def test_a_rejected_command_or_dry_run_does_not_change_the_saved_settings(experiment):
    experiment.run_command("extract")
    saved_settings = (experiment.output_directory / "settings.json").read_text()
    assert "anchorcomp train" in experiment.run_command("generate", "train.steps=7", exit_code=1)
    output = experiment.run_command("all", "train.steps=7", "--dry-run")
    assert "2 to run; after train mixed" in output and "#SBATCH --gres=gpu:a100:1" in output
    assert (experiment.output_directory / "settings.json").read_text() == saved_settings
    assert experiment.list_started_tasks() == EXTRACTION_TASKS


def test_training_on_rendered_scenes_also_extracts_them(experiment):
    experiment.run_command("train", "scenes.count=40")
    assert experiment.list_started_tasks() == [*EXTRACTION_TASKS, "train-mixed"]


def test_a_failure_names_its_shard_and_log_skips_only_its_dependents_and_is_retried(experiment):
    experiment.inject_faults("train-desert.fail")
    output = experiment.run_command("all", "category=desert,forest", exit_code=1)
    log_path = experiment.output_directory / "logs" / "train" / "desert.log"
    assert "train desert failed: ValueError: train-desert raised" in output and str(log_path) in output
    assert "Traceback" in log_path.read_text() and "Traceback" not in output
    assert (
        f"train desert failed: ValueError: train-desert raised on rank 0\nlog: {log_path}"
        in experiment.get_status()
    )
    assert experiment.list_started_tasks() == [*EXTRACTION_TASKS, "train-desert", "train-forest"]
    experiment.clear_faults("train-desert.fail")
    experiment.run_command("all")
    assert [row["task"] for row in experiment.read_events()][6:] == [
        "train-desert",
        "generate-0",
        "generate-1",
    ]


def test_a_deleted_output_is_rebuilt_and_later_steps_stay_done(experiment):
    experiment.run_command("all")
    (experiment.output_directory / "extract-1.txt").unlink()
    assert "extract-1.txt is missing" in experiment.get_status()
    assert "Nothing to do" in experiment.run_command("generate")
    experiment.run_command("all")
    assert experiment.list_started_tasks() == sorted([*ALL_TASKS, "extract-1"])


def test_changed_settings_rerun_only_the_dependent_tasks(experiment):
    experiment.run_command("all")
    experiment.run_command("train", "train.steps=7")
    assert "generate 2 stale" in experiment.get_status()
    assert experiment.list_started_tasks() == [*ALL_TASKS, "train-mixed"]


def test_output_modified_by_a_failed_run_is_rebuilt_under_the_previous_settings(experiment):
    experiment.run_command("all", "train.steps=5")
    experiment.inject_faults("train-mixed.fail")
    experiment.run_command("train", "train.steps=7", exit_code=1)
    experiment.clear_faults("train-mixed.fail")
    experiment.run_command("train", "train.steps=5")
    assert (experiment.output_directory / "train-mixed.txt").read_text() != "incomplete"


def test_a_task_whose_input_changed_while_it_ran_is_not_stamped(experiment):
    experiment.inject_faults("train-mixed.block")
    first = experiment.start_command("all")
    experiment.wait_until(lambda: experiment.read_events("train-mixed"))
    experiment.run_command("jobs/extract.py", "extract.shard_size=7")
    experiment.clear_faults("train-mixed.block")
    assert "needs anchors" in experiment.wait_for_exit(first, exit_code=1)
    assert not (experiment.output_directory / "stamps" / "train" / "mixed.json").exists()


def test_a_concurrent_command_waits_for_the_first_and_cannot_change_its_settings(experiment):
    experiment.inject_faults("extract-0.block")
    first = experiment.start_command("extract")
    experiment.wait_until(lambda: experiment.read_events("extract-0"))
    assert "extract 1 running, 2 queued\n0 running: 3/10 steps, loss 0.25" in experiment.get_status()
    assert "other settings" in experiment.run_command("extract", "extract.shard_size=7", exit_code=1)
    second = experiment.start_command("train")
    experiment.wait_until(lambda: experiment.list_job_directories("train"))
    experiment.clear_faults("extract-0.block")
    experiment.wait_for_exit(first)
    experiment.wait_for_exit(second)
    assert experiment.list_started_tasks() == [*EXTRACTION_TASKS, "train-mixed"]


def test_concurrent_job_scripts_run_each_task_once(experiment):
    experiment.inject_faults("extract-0.block")
    first = experiment.start_command("jobs/extract.py")
    experiment.wait_until(lambda: experiment.read_events("extract-0"))
    second = experiment.start_command("jobs/extract.py")
    assert "waiting for another process" in second.stdout.readline()
    experiment.clear_faults("extract-0.block")
    experiment.wait_for_exit(first)
    experiment.wait_for_exit(second)
    assert experiment.list_started_tasks() == EXTRACTION_TASKS


def test_a_job_script_runs_its_part_and_checks_its_inputs(experiment):
    experiment.run_command("jobs/extract.py", "--stage", "extract", "--part", "0/2")
    assert "needs extract 1" in experiment.run_command("jobs/extract.py", "--stage", "anchors", exit_code=1)
    assert experiment.list_started_tasks() == ["extract-0", "extract-2"]


def test_cancel_lets_local_training_save(experiment):
    experiment.inject_faults("train-mixed.block")
    process = experiment.start_command("all")
    experiment.wait_until(lambda: experiment.read_events("train-mixed"))
    assert f"process {process.pid}" in experiment.run_command("cancel")
    experiment.wait_for_exit(process, exit_code=75)
    assert experiment.read_events("train-mixed", "saved")
    assert "train mixed stopped: 3/10 steps" in experiment.get_status()


def test_partial_files_are_removed_after_a_kill_but_not_while_a_task_runs(experiment):
    experiment.inject_faults("train-mixed.block")
    process = experiment.start_command("all")
    experiment.wait_until(lambda: experiment.read_events("train-mixed"))
    partial_path = experiment.output_directory / "training" / ".partial-0123abcd-step-5"
    partial_path.mkdir(parents=True)
    experiment.run_command("extract")
    assert partial_path.exists()
    os.kill(process.pid, signal.SIGKILL)
    experiment.wait_for_exit(process, exit_code=-signal.SIGKILL)
    assert "train mixed failed: The process was killed" in experiment.get_status()
    experiment.clear_faults("train-mixed.block")
    experiment.run_command("all")
    assert not partial_path.exists()


def test_a_full_disk_gives_a_one_line_error_and_leaves_the_task_unfinished(experiment):
    experiment.inject_faults("anchors-anchors.full")
    output = experiment.run_command("extract", exit_code=1)
    assert "anchors failed: OSError" in output and "Traceback" not in output
    assert "anchors failed" in experiment.get_status()
    assert (
        not list(experiment.output_directory.rglob(".partial-*"))
        and not (experiment.output_directory / "anchors-anchors.txt").exists()
    )
    experiment.clear_faults("anchors-anchors.full")
    experiment.run_command("extract")


def test_threads_follow_the_allocation_and_unset_kernel_caches_are_temporary(experiment):
    experiment.environment = {
        key: value for key, value in experiment.environment.items() if "_CACHE_DIR" not in key
    }
    experiment.environment |= {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "1", "OMP_NUM_THREADS": "64"}
    experiment.environment["TRITON_CACHE_DIR"] = "/user/cache"
    experiment.run_command("jobs/extract.py")
    row = experiment.read_events()[0]
    assert (row["cpus"], row["OMP_NUM_THREADS"], row["TRITON_CACHE_DIR"]) == (1, "1", "/user/cache")
    assert not Path(row["TORCHINDUCTOR_CACHE_DIR"]).exists()


def test_all_outputs_are_group_writable_under_umask_002(experiment):
    previous_umask = os.umask(0o002)
    try:
        experiment.run_command("all")
    finally:
        os.umask(previous_umask)
    assert [
        path for path in experiment.output_directory.rglob("*") if not path.stat().st_mode & stat.S_IWGRP
    ] == []


def test_the_error_of_the_failing_rank_is_reported(experiment):
    experiment.inject_faults("train-mixed.fail1", "train-mixed.block")
    output = experiment.run_command("all", "train.processes=2", exit_code=1)
    assert "anchorcomp: train mixed failed: ValueError: train-mixed raised on rank 1" in output
    assert {row["WORLD_SIZE"] for row in experiment.read_events("train-mixed")} == {"2"}


def test_multiple_nodes_are_rejected_without_slurm(experiment):
    assert "train.nodes=2 needs Slurm" in experiment.run_command("all", "train.nodes=2", exit_code=1)
    assert not experiment.output_directory.exists()


def test_unconfigured_slurm_is_reported_in_one_line(experiment):
    experiment.mock_commands(
        sinfo="echo 'sinfo: fatal: Could not establish a configuration source' >&2; exit 1"
    )
    lines = experiment.run_command("extract", "base=some/model").splitlines()
    assert lines[0] == "Slurm is installed but not configured, so the stages run on this machine."
    assert lines[1] == "[extract 0] started"


def test_an_unreachable_controller_allows_a_local_run_only_for_the_small_base(experiment):
    experiment.mock_commands(sinfo="echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1")
    assert "add --local" in experiment.run_command("extract", "base=some/model", exit_code=1)
    assert "run on this machine" in experiment.run_command("extract")


@pytest.mark.parametrize("stage", ["base", "segmenter"])
def test_multiple_ranks_reject_a_single_process_stage(stage, tiny, base_of, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    base = "small" if stage == "base" else base_of()
    settings = load_settings([*tiny, "condition=layout", f"base={base}", f"out={tmp_path}"])
    with pytest.raises(UserError, match=f"--stage {stage}` without accelerate"):
        run_manual_job(settings, "train")


@pytest.mark.parametrize("command", ["all", "jobs/extract.py"])
def test_a_failure_stays_visible_when_the_experiment_cannot_be_planned(experiment, command):
    experiment.inject_faults("extract-1.fail")
    experiment.run_command(command, exit_code=1)
    experiment.inject_faults("plan.fail")
    assert "failed: ValueError: extract-1 raised" in experiment.get_status(exit_code=1)


def test_a_failure_stays_visible_when_its_digest_changes(experiment):
    experiment.inject_faults("train-mixed.fail")
    experiment.run_command("all", exit_code=1)
    experiment.run_command("extract", "extract.shard_size=7")
    assert "train mixed failed: ValueError" in experiment.get_status(exit_code=1)


def test_omp_num_threads_also_limits_the_unset_thread_variables(monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert set(compute_thread_limits(16).values()) == {"16"}
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert set(compute_thread_limits(16).values()) == {"2"}
    monkeypatch.setenv("MKL_NUM_THREADS", "4")
    assert compute_thread_limits(16)["MKL_NUM_THREADS"] == "4"


def test_a_rank_on_another_node_starts_without_seeing_the_lock(experiment):
    experiment.run_command("extract")
    experiment.inject_faults("train-mixed.block")
    experiment.environment |= {"WORLD_SIZE": "2", "RANK": "0"}
    main_rank = experiment.start_command("jobs/train.py")
    experiment.wait_until(lambda: experiment.read_events("train-mixed"))
    (experiment.output_directory / "tasks" / "train" / "mixed.lock").unlink()
    experiment.environment["RANK"] = "1"
    second_rank = experiment.start_command("jobs/train.py")
    experiment.wait_until(lambda: len(experiment.read_events("train-mixed")) == 2)
    experiment.clear_faults("train-mixed.block")
    experiment.wait_for_exit(main_rank)
    experiment.wait_for_exit(second_rank)


@pytest.mark.parametrize(
    ("mount", "expected"),
    [
        ("lustre rw,localflock", "lustre with localflock"),
        ("lustre rw,flock", ""),
        ("nfs rw,nolock", "nfs with nolock"),
        ("nfs4 rw,local_lock=none", ""),
        ("beegfs rw,cfgFile={}/missing.conf", "beegfs without tuneUseGlobalFileLocks=true"),
        ("beegfs rw,cfgFile={}/client.conf", ""),
    ],
)
def test_node_local_locking_is_detected_from_the_mount(tmp_path, monkeypatch, mount, expected):
    (tmp_path / "client.conf").write_text("tuneUseGlobalFileLocks = true\n")
    mount_table = tmp_path / "mounts"
    mount_table.write_text(f"/dev/a / ext4 rw 0 0\nserver /my\\040scratch {mount.format(tmp_path)} 0 0\n")
    monkeypatch.setattr(locks, "MOUNT_TABLE", mount_table)
    assert locks.find_node_local_locking(Path("/my scratch/runs")) == expected
    assert locks.find_node_local_locking(Path("/home")) == ""
