"""The GPU check, with shell scripts in place of Python and nvidia-smi."""

import csv
import os
import sys

import psutil
import pytest

from benchmarks import gpu_check


@pytest.fixture
def run_gpu_check(tmp_path, monkeypatch):
    """Return the exit code and the summary's rows by check. `demo_script` replaces the demo."""

    def run_main(demo_script, *arguments):
        scripts = {
            "nvidia-smi": "echo 100; echo 2000",
            "python": f'echo "$@"; sleep 0.1; case "$*" in *preset=demo*) {demo_script};; esac',
        }
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "model_index.json").touch()
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
        monkeypatch.setattr(sys, "argv", ["check", f"--configs={tmp_path}", f"--out={tmp_path}", *arguments])
        monkeypatch.setattr(gpu_check, "POLL_SECONDS", 0.01)
        monkeypatch.setattr(gpu_check, "STOP_SECONDS", 0.1)
        exit_code = 0
        try:
            gpu_check.main()
        except SystemExit as error:
            exit_code = error.code
        with (tmp_path / "summary.csv").open() as file:
            return exit_code, {row["check"]: row for row in csv.DictReader(file)}

    return run_main


def test_the_benchmark_receives_the_demo_and_further_options(run_gpu_check, tmp_path):
    exit_code, rows = run_gpu_check("true", "--compile", "blocks")
    assert exit_code == 0 and list(rows) == ["cuda", "tests", "demo", "speed"]
    assert {(row["status"], row["peak_gpu_gb"]) for row in rows.values()} == {("passed", "2.10")}
    experiment = (tmp_path / "demo.log").read_text().split("out=")[1].strip()
    assert (tmp_path / "speed.log").read_text().endswith(f"--experiment={experiment} --compile blocks\n")


def test_a_failed_demo_fails_the_check_and_the_benchmark_still_runs(run_gpu_check, tmp_path):
    exit_code, rows = run_gpu_check("exit 3")
    assert (exit_code, rows["demo"]["status"], rows["speed"]["status"]) == (1, "exit code 3", "passed")
    assert "quality" not in (tmp_path / "speed.log").read_text()


def test_a_timeout_kills_the_children_of_a_check_that_ignores_sigint(run_gpu_check, tmp_path):
    exit_code, rows = run_gpu_check("trap '' INT; sleep 60 & echo $!; wait", "--timeout", "3")
    assert (exit_code, rows["demo"]["status"]) == (1, "timeout")
    pid = int((tmp_path / "demo.log").read_text().split()[-1])
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
