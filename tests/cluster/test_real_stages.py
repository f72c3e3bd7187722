"""The real stages, at toy size."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STAGES = {"render", "extract", "anchors", "base", "encode", "train", "generate", "evaluate", "report"}
# A sitecustomize module that logs the start and the network connections of every process.
SOCKET_AUDIT_HOOK = """
import os, sys
audit_log = open(os.environ["AUDIT_LOG"], "a", buffering=1)
print("started", os.environ.get("SLURM_JOB_ID", "launcher"), file=audit_log)

def log_connection(event, args):
    if event == "socket.connect" and not isinstance(args[1], str | bytes):
        print("connection", args[1], file=audit_log)

sys.addaudithook(log_connection)
"""


@pytest.mark.slurm
def test_all_stages_run_offline_in_arrays_and_a_rerun_submits_nothing(
    cluster, create_experiment, tiny, tmp_path
):
    experiment = create_experiment(tiny, on_slurm=True)
    (tmp_path / "sitecustomize.py").write_text(SOCKET_AUDIT_HOOK)
    experiment.environment |= {"PYTHONPATH": f"{tmp_path}:{ROOT}", "AUDIT_LOG": str(tmp_path / "audit_log")}
    experiment.write_site()
    experiment.timeout_seconds = 900
    output = experiment.run_command("launch/all.py", "--wait")
    assert {"extract", "encode", "generate", "evaluate"} <= set(
        re.findall(r"Submitted (\w+).* \(\d+ tasks", output)
    )
    with (experiment.output_directory / "report" / "results.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["variant"] == "placed"]
    assert len(rows) == 6 and all((experiment.output_directory / row["file"]).is_file() for row in rows)
    assert (
        json.loads((experiment.output_directory / "adapters" / "mixed-placed" / "adapter.json").read_text())[
            "steps"
        ]
        == 6
    )
    assert Path(output.splitlines()[-1].removeprefix("Done: ")).is_file()
    assert "Nothing to do" in experiment.run_command("all")
    audit_log = (tmp_path / "audit_log").read_text()
    assert len(set(re.findall(r"started (\d+)", audit_log))) >= len(STAGES) and "connection" not in audit_log


def test_a_kill_in_every_stage_changes_neither_results_nor_weights(tmp_path, tiny):
    script = ROOT / "benchmarks" / "faults.py"
    command = [sys.executable, script, str(2 * len(STAGES)), tmp_path, "--seed=1", *tiny]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"kill \d+: (\w+)", result.stdout)) == STAGES
    assert re.search(r"identical .*results\.csv, adapters/mixed-placed/.*\.safetensors", result.stdout)
