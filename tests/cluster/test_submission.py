"""Submission at sites that wrap Slurm's commands or configure them through the environment."""

import re

import pytest

from anchorcomp.cluster.job_spec import SQUEUE_NAME_WIDTH, create_job_name
from anchorcomp.config.loader import load_settings
from anchorcomp.stages.task import Step, Task

# A mock sbatch that enqueues its script in the file that LIST_JOBS prints, as job 41, 42 and so on.
ENQUEUE_JOB = """
queue=$(dirname "$0")/queue; touch "$queue"; id=$((41 + $(wc -l < "$queue")))
echo "$id|RUNNING|None|$(sed -n 's/^#SBATCH --job-name=//p' "${@: -1}")" >> "$queue"
"""
LIST_JOBS = 'echo "CLUSTER: banner | text"; cat "$(dirname "$0")/queue" 2>/dev/null; true'


def read_script(experiment, stage):
    return (experiment.list_job_directories(stage)[0] / "job_submission.sh").read_text()


@pytest.mark.parametrize(
    "response",
    [
        'echo "Your last job 7 used 3 hours"; echo "Submitted batch job $id on cluster west"',
        'echo "$id;west"',
        'echo "Accepted. Budget of job 7: 100"',
        'echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
    ],
)
def test_an_accepted_job_is_tracked_whatever_sbatch_prints(experiment, response):
    experiment.mock_commands(sbatch=ENQUEUE_JOB + response, squeue=LIST_JOBS)
    output = experiment.run_command("extract")
    assert re.findall(r"as job (\d+)", output) == ["41", "42"]
    assert "--dependency=afterok:41\n" in read_script(experiment, "anchors")


@pytest.mark.parametrize(("error", "expected_spec_count"), [("Socket timed out", 1), ("Invalid account", 0)])
def test_the_spec_is_kept_unless_slurm_rejected_the_job(experiment, error, expected_spec_count):
    experiment.mock_commands(sbatch=f"echo {error} >&2; exit 1")
    assert error in experiment.run_command("extract", exit_code=1)
    assert len(experiment.list_job_directories()) == expected_spec_count


def test_doctor_and_submission_pass_the_same_environment_and_script(experiment):
    experiment.mock_commands(
        sbatch='env | grep -E "^(SBATCH|SLURM)_" | sort | xargs >> "$0.environment"\n'
        'grep -h ^#SBATCH "${@: -1}" | grep -vE "job-name|output" | xargs >> "$0.options"\n'
        'echo "Submitted batch job $$"'
    )
    experiment.environment |= {"SBATCH_ACCOUNT": "vision", "SBATCH_JOB_NAME": "x", "SBATCH_TIMELIMIT": "1"}
    experiment.environment |= {"SLURM_JOB_ID": "3", "SLURM_MEM_PER_CPU": "100"}
    experiment.run_command("doctor", exit_code=None)
    doctor_call_count = len(experiment.read_calls("sbatch"))
    assert all("--test-only" in call for call in experiment.read_calls("sbatch"))
    experiment.run_command("extract")
    environments = (experiment.mock_directory / "sbatch.environment").read_text().splitlines()
    assert set(environments) == {"SBATCH_ACCOUNT=vision"}
    options = (experiment.mock_directory / "sbatch.options").read_text().splitlines()
    assert options[0] == options[doctor_call_count] and "--array=0-2" in options[0]


@pytest.mark.parametrize("variable", ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_jobs_are_tracked_on_the_cluster_that_received_them(experiment, variable):
    experiment.mock_commands(sbatch=f"{ENQUEUE_JOB}echo $id", squeue=LIST_JOBS, scancel='rm "${0%/*}/queue"')
    experiment.environment[variable] = "west"
    experiment.run_command("extract")
    del experiment.environment[variable]
    assert "Stopped job 41, job 42" in experiment.run_command("cancel")
    for command in ("sinfo", "sbatch", "squeue", "scancel"):
        assert {call.split()[0] for call in experiment.read_calls(command)} == {"[west]"}


def test_a_gpu_partition_that_rejects_the_account_is_skipped(experiment):
    experiment.mock_commands(
        sinfo="printf '%s|1|%s|8|32000|infinite|2|up\\n' 'cpu*' '(null)' private gpu:a100:1 open gpu:a100:1",
        sbatch='! grep -q partition=private "${@: -1}" && echo "Submitted batch job $$"',
    )
    assert re.search(r"Submitted train mixed .*partition open", experiment.run_command("all"))


def test_partial_files_are_kept_while_squeue_lists_a_job_whose_lock_is_invisible(experiment):
    experiment.mock_commands(sbatch=f"{ENQUEUE_JOB}echo $id", squeue=LIST_JOBS)
    experiment.run_command("extract")
    partial_path = experiment.output_directory / ".partial-0123abcd-anchors.csv"
    partial_path.touch()
    experiment.run_command("extract")
    assert partial_path.exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("category=mixed,desert variant=placed,paper", {"mix-plac", "mix-pape", "des-plac", "des-pape"}),
        ("variant=placed,placed2 variants.placed2.like=placed", {"placed.a", "placed2."}),
    ],
)
def test_job_names_distinguish_the_models_in_the_default_squeue_width(tmp_path, arguments, expected):
    settings = load_settings([f"out={tmp_path}", *arguments.split()])
    steps = [Step(f"train {model.name}", (Task("train", model.name, ""),)) for model in settings.models]
    assert {create_job_name(settings, step)[:SQUEUE_NAME_WIDTH] for step in steps} == expected
