"""The commands on the real local Slurm, with the toy stages."""

import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from anchorcomp.cluster import slurm

pytestmark = pytest.mark.slurm

ROOT = Path(__file__).parents[2]
EXTRACTION_TASKS = ["anchors-anchors", "extract-0", "extract-1", "extract-2"]
ALL_TASKS = [*EXTRACTION_TASKS, "generate-0", "generate-1", "train-mixed"]


@pytest.fixture
def experiment(cluster, create_experiment):
    experiment = create_experiment(on_slurm=True)
    experiment.write_site()
    return experiment


def list_submitted_steps(output):
    return re.findall(r"Submitted (.*) as job", output)


def start_training(experiment, *arguments, rank_count=1):
    """Return the job ID once `rank_count` ranks are training."""
    experiment.run_command("extract", "--local")
    experiment.inject_faults("train-mixed.block")
    experiment.run_command("train", *arguments)
    experiment.wait_until(lambda: len(experiment.read_events("train-mixed")) == rank_count)
    return experiment.list_jobs()[0].id


def restart_immediately(experiment, job):
    """Skip the delay that Slurm imposes on a requeued job."""
    experiment.wait_until(lambda: [queued.state for queued in experiment.list_jobs()] == ["PENDING"])
    time.sleep(1.5)  # a node rejects a job in the second in which it revoked its credential
    slurm.run_command("scontrol", "update", f"JobId={job}", "StartTime=now")


def test_concurrent_commands_submit_once_and_later_edits_do_not_affect_the_jobs(experiment):
    experiment.write_site("array_limit: 2\nsetup: ['export FROM_SETUP=first']")
    experiment.inject_faults("extract-0.block")
    processes = [experiment.start_command("all", "train.steps=5") for _ in range(2)]
    output = "".join(map(experiment.wait_for_exit, processes))
    assert list_submitted_steps(output) == ["extract", "extract", "anchors", "train mixed", "generate"]
    experiment.run_command("extract", "train.steps=9")
    experiment.write_site("setup: ['export FROM_SETUP=second']")
    assert "other settings" in experiment.run_command("all", exit_code=1)
    experiment.clear_faults("extract-0.block")
    assert not list_submitted_steps(experiment.run_command("all", "train.steps=5", "--wait"))
    assert experiment.list_started_tasks() == ALL_TASKS
    assert {(row["steps"], row["FROM_SETUP"], row["HF_HUB_OFFLINE"]) for row in experiment.read_events()} == {
        (5, "first", "1")
    }
    train, anchors = experiment.read_events("train-mixed")[0], experiment.read_events("anchors-anchors")[0]
    assert (train["SLURM_JOB_PARTITION"], train["CUDA_VISIBLE_DEVICES"]) == ("gpu", "0")
    assert (anchors["SLURM_JOB_PARTITION"], anchors["cpus"], anchors["OMP_NUM_THREADS"]) == ("cpu", 1, "1")


def test_failed_and_killed_shards_are_named_and_block_their_dependents_until_retried(experiment):
    experiment.inject_faults("extract-1.fail", "extract-2.crash")
    output = experiment.run_command("all", "--wait", exit_code=1)
    assert "extract-1 raised" in output and "killed by SIGKILL" in output
    status = experiment.get_status()
    assert "extract 1 done, 2 failed\n0 done\n1 failed: ValueError: extract-1 raised" in status
    assert "Traceback" in Path(re.search(r"log: (.*)", status)[1]).read_text()
    assert not experiment.list_jobs() and experiment.list_started_tasks() == EXTRACTION_TASKS[1:]
    experiment.clear_faults("extract-1.fail", "extract-2.crash")
    experiment.run_command("extract", "--wait")
    assert experiment.list_started_tasks() == sorted([*EXTRACTION_TASKS, "extract-1", "extract-2"])


def test_dependents_of_a_failed_shard_wait_for_its_retry(experiment):
    experiment.inject_faults("extract-0.block", "extract-1.fail")
    experiment.run_command("extract")
    assert list_submitted_steps(experiment.run_command("train", "--partition", "cpu")) == ["train mixed"]
    experiment.wait_until(
        lambda: experiment.read_events("extract-1") and "1 failed" in experiment.get_status()
    )
    experiment.clear_faults("extract-1.fail")
    assert list_submitted_steps(experiment.run_command("extract")) == ["extract"]
    experiment.clear_faults("extract-0.block")
    assert not list_submitted_steps(experiment.run_command("train", "--wait"))
    assert experiment.list_started_tasks() == sorted([*EXTRACTION_TASKS, "extract-1", "train-mixed"])
    assert experiment.read_events("train-mixed")[0]["SLURM_JOB_PARTITION"] == "cpu"


def test_a_job_checks_its_inputs_when_it_starts(experiment):
    experiment.run_command("extract", "--local")
    experiment.write_site("gpu.options: {hold: true}")
    experiment.run_command("train")
    (experiment.output_directory / "anchors-anchors.txt").unlink()
    slurm.run_command("scontrol", "release", experiment.list_jobs()[0].id)
    experiment.wait_until(lambda: not experiment.list_jobs())
    assert "train mixed failed: This needs anchors" in experiment.get_status()
    assert not experiment.read_events("train-mixed")


@pytest.mark.parametrize("done_before", [False, True])
def test_a_failing_setup_line_is_reported_with_its_output(experiment, done_before):
    if done_before:
        experiment.run_command("extract", "--local", "extract.shard_size=1")
        experiment.arguments.append("extract.shard_size=2")
    experiment.write_site("setup: ['echo no module named cuda >&2; exit 1']")
    assert "no module named cuda" in experiment.run_command("extract", "--wait", exit_code=1)


def test_inputs_of_an_active_job_are_not_overwritten(experiment):
    start_training(experiment)
    assert "train mixed is queued or running, and needs" in experiment.run_command(
        "extract", "extract.shard_size=7", exit_code=1
    )


def test_the_warning_saves_and_requeues_until_the_requeue_limit(experiment):
    experiment.write_site("requeues: 1")
    job = start_training(experiment)
    assert f"train mixed running: 3/10 steps, loss 0.25, 0:00:00 left (job {job})" in experiment.get_status()
    slurm.run_command("scancel", "--signal=USR2", job)
    restart_immediately(experiment, job)
    assert len(experiment.read_events("train-mixed", "saved")) == 1
    experiment.wait_until(lambda: len(experiment.read_events("train-mixed")) == 2)
    slurm.run_command("scancel", "--signal=USR2", job)
    experiment.wait_until(lambda: not experiment.list_jobs())
    assert len(experiment.read_events("train-mixed", "saved")) == 2
    assert "train mixed failed: The job was stopped 2 times" in experiment.get_status()


def test_a_preempted_job_saves_and_finishes_later(experiment):
    job = start_training(experiment)
    slurm.run_command(
        "sbatch", "-p", "urgent", "-w", "node2", "--exclusive", "-o", "/dev/null", "--wrap", "true"
    )
    restart_immediately(experiment, job)
    assert len(experiment.read_events("train-mixed", "saved")) == 1
    experiment.clear_faults("train-mixed.block")
    assert not list_submitted_steps(experiment.run_command("train", "--wait"))


def test_two_nodes_form_one_process_group_and_every_rank_saves_before_the_requeue(experiment):
    experiment.write_site("gpu_option: none")
    job = start_training(experiment, "train.nodes=2", "--partition", "urgent", rank_count=2)
    ranks = {
        (row["rank"], row["WORLD_SIZE"], row["SLURMD_NODENAME"])
        for row in experiment.read_events("train-mixed")
    }
    assert ranks == {(0, "2", "node1"), (1, "2", "node2")}
    slurm.run_command("scancel", "--signal=USR2", job)
    restart_immediately(experiment, job)
    assert {row["rank"] for row in experiment.read_events("train-mixed", "saved")} == {0, 1}
    experiment.clear_faults("train-mixed.block")
    assert not list_submitted_steps(experiment.run_command("train", "--wait", "--partition", "urgent"))


def test_cancel_stops_only_this_experiment_without_a_requeue(experiment, create_experiment):
    other = create_experiment(on_slurm=True)
    other.write_site("cpu.options: {hold: true}")
    other.run_command("extract")
    start_training(experiment)
    experiment.run_command("generate")
    shutil.copytree(experiment.output_directory, experiment.directory / "copy")
    assert "Nothing is queued" in experiment.run_command("cancel", "out=copy")
    experiment.run_command("cancel")
    assert not experiment.list_jobs() and len(other.list_jobs()) == 4
    assert experiment.read_events("train-mixed", "saved")
    assert re.search(r"train mixed stopped.*\ngenerate 2 stopped", experiment.get_status())


def test_a_dry_run_prints_the_script_that_is_then_submitted(experiment):
    experiment.write_site("cpu.options: {hold: true}")
    dry_run_output = experiment.run_command("extract", "--dry-run")
    assert not experiment.output_directory.exists()
    experiment.run_command("extract")
    script = (experiment.list_job_directories("extract")[0] / "job_submission.sh").read_text()
    assert re.sub(r"-[0-9a-f]{8}\b", "", script) in re.sub(r"-[0-9a-f]{8}\b", "", dry_run_output)
    assert "--array=0-2" in script


def test_a_rejected_submission_leaves_no_files_and_doctor_predicts_it(experiment):
    experiment.write_site("cpu.options: {constraint: nonesuch}")
    assert "CPU jobs are rejected" in experiment.run_command("doctor", exit_code=1)
    assert "Slurm rejected extract" in experiment.run_command("extract", exit_code=1)
    assert [path.name for path in (experiment.output_directory / "orders").iterdir()] == ["launch.lock"]


def test_invalid_requests_are_rejected_before_submission(experiment):
    assert "Did you mean gpu?" in experiment.run_command("extract", "--partition", "gpus", exit_code=1)
    assert "without %" in experiment.run_command("extract", "out=100%", exit_code=1)
    experiment.environment |= {"HF_HUB_CACHE": str(experiment.directory / "empty"), "HF_HUB_OFFLINE": "1"}
    assert "base=some/model" in experiment.run_command("all", "base=some/model", exit_code=1)
    assert not experiment.output_directory.exists()


def test_the_sbatch_templates_run_the_job_scripts(experiment):
    experiment.environment["PATH"] = f"{Path(sys.executable).parent}:{experiment.environment['PATH']}"
    (experiment.directory / "jobs").symlink_to(ROOT / "jobs")

    def submit_template(template, *arguments, flags=()):
        script = ROOT / "slurm" / "templates" / f"{template}.sbatch"
        experiment.wait_for_exit(
            experiment.start_process(
                "sbatch", "--mem=1G", "-c1", *flags, script, *arguments, *experiment.arguments
            )
        )
        experiment.wait_until(lambda: not slurm.read_queue([f"anchorcomp-{template}"]))

    submit_template("cpu", "extract", "--stage", "extract", flags=["--array=0-1"])
    submit_template("cpu", "extract")
    submit_template("train", flags=["-p", "gpu"])
    submit_template("gpu", "generate", flags=["-p", "gpu", "--array=0-1"])
    assert experiment.list_started_tasks() == ALL_TASKS
    assert len({row["pid"] for row in experiment.read_events()}) == 6


def test_a_job_that_reaches_its_time_limit_saves_and_finishes_after_the_requeue(experiment):
    experiment.write_site("gpu.minutes: 2\nwarning_seconds: 59")
    job = start_training(experiment)
    # Lowering the limit brings the warning forward to slurmctld's next check, within 30 s.
    slurm.run_command("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    experiment.wait_until(lambda: experiment.read_events("train-mixed", "saved"))
    experiment.clear_faults("train-mixed.block")
    experiment.wait_until(lambda: [queued.state for queued in experiment.list_jobs()] == ["PENDING"])
    slurm.run_command("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    restart_immediately(experiment, job)
    assert not list_submitted_steps(experiment.run_command("train", "--wait"))
    assert len(experiment.read_events("train-mixed")) == 2


def test_doctor_tests_the_gpu_of_a_compute_node_from_the_login_node(experiment):
    mock_torch = experiment.directory / "torch.py"  # `python -m` imports from the working directory
    mock_torch.write_text(
        "from types import SimpleNamespace\n__version__ = '2.16.0'\n"
        "version, cuda = SimpleNamespace(cuda='13.2'), SimpleNamespace(is_available=lambda: False)\n"
    )
    output = experiment.run_command("doctor", "--gpu", exit_code=1)
    assert re.search(r"PROBLEM +gpu .*SLURM_JOB_GPUS=0.*NVIDIA driver .*CUDA 13\.2", output)
    assert not list(experiment.directory.glob("tmp*")) and not experiment.output_directory.exists()
