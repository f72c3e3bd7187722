"""The commands with the real plan, without running any stage."""

import ast
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from anchorcomp.cli.main import COMMANDS, main
from anchorcomp.config.loader import load_settings, save_settings

ROOT = Path(__file__).parents[2]
HEAVY_MODULES = {"torch", "pandas", "cv2", "diffusers", "accelerate", "matplotlib"}


@pytest.fixture
def run_cli(tmp_path):
    """On a machine with no Slurm, no network and no cached weights."""
    isolated_environment = {
        "SLURM_CONF": str(tmp_path / "none"),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(ROOT),
    }

    def run_cli(*arguments, exit_code=0, python_flags=()):
        command = [sys.executable, *python_flags, "-m", "anchorcomp", *arguments]
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | isolated_environment, capture_output=True, text=True
        )
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_cli


def parse_imported_modules(output):
    return {line.split("|")[-1].strip() for line in output.splitlines() if line.startswith("import time:")}


def test_help_lists_every_command_and_imports_no_library(run_cli):
    output = run_cli("--help", python_flags=["-X", "importtime"])
    assert all(f"\n  {name} " in output for name in COMMANDS)
    assert not parse_imported_modules(
        output + run_cli("train", "--help", python_flags=["-X", "importtime"])
    ) & {"omegaconf", "pydantic", "numpy"}


def test_planning_and_status_import_no_heavy_module(run_cli, tmp_path):
    save_settings(load_settings(["preset=demo", f"out={tmp_path / 'out'}"]))
    for arguments in (["all", "--dry-run"], ["status"], ["cancel"]):
        modules = parse_imported_modules(run_cli(*arguments, "out=out", python_flags=["-X", "importtime"]))
        assert "anchorcomp.config.loader" in modules and not modules & HEAVY_MODULES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("extract", "data="),
        ("train preset=demo train.stpes=3", "Did you mean train.steps?"),
        ("train preset=demo category=dessert", "Did you mean desert?"),
        ("train preset=demo base=some/model", "base=some/model is not a"),
        ("all preset=demo evaluate.judge=dinov2", "dinov2-small"),
        ("all preset=demo site=lokal", "Did you mean local?"),
        ("generate preset=demo", "anchorcomp extract preset=demo\n  anchorcomp train preset=demo"),
        ("job generate preset=demo", "Run `anchorcomp train`"),
        ("status", "contains no experiment"),
    ],
)
def test_invalid_input_is_rejected_with_its_fix_before_anything_is_written(
    run_cli, tmp_path, arguments, message
):
    output = run_cli(*arguments.split(), exit_code=1)
    assert message in output and "Traceback" not in output
    assert not (tmp_path / "runs").exists()


def test_a_misspelt_command_suggests_the_nearest(run_cli):
    assert "Did you mean train?" in run_cli("trian", exit_code=2)


def test_status_names_the_sibling_experiments_of_an_empty_directory(run_cli, tmp_path):
    save_settings(load_settings(["preset=demo", f"out={tmp_path / 'runs' / 'demo'}"]))
    assert f"out={tmp_path / 'runs' / 'demo'}" in run_cli("status", exit_code=1)


def test_doctor_reports_every_problem_at_once_and_passes_the_demo(run_cli):
    output = run_cli("doctor", exit_code=1)
    assert [line.split()[1] for line in output.splitlines() if "PROBLEM" in line] == [
        "plan",
        "base",
        "metrics",
    ]
    assert "PROBLEM" not in run_cli("doctor", "preset=demo")


def test_prefetch_names_every_failed_download(run_cli):
    output = run_cli("prefetch", exit_code=1)
    assert "stable-diffusion-v1-5" in output and "dinov2-small" in output
    assert "The weights are ready" in run_cli("prefetch", "preset=demo")


def test_version_prints_the_installed_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"anchorcomp {metadata.version('anchorcomp')}\n"


@pytest.mark.parametrize("arguments", ["draw desert --n 4", "all --dry", "doctor --part gpu", "--vers"])
def test_an_abbreviated_option_is_rejected(arguments, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(arguments.split())
    assert "unrecognized arguments" in capsys.readouterr().err


def test_no_parser_accepts_abbreviated_options():
    calls = [
        (f"{path.relative_to(ROOT)}:{node.lineno}", ast.unparse(node))
        for package in ("anchorcomp", "benchmarks")
        for path in (ROOT / package).rglob("*.py")
        if "argparse" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("ArgumentParser", "add_parser"))
    ]
    assert calls and [location for location, call in calls if "allow_abbrev=False" not in call] == []
