"""`anchorcomp requests` and `evaluate.external.NAME=DIR`."""

import argparse
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from anchorcomp.cli import requests
from anchorcomp.utils.errors import UserError
from tests.stages.evaluation.conftest import ARGUMENTS, render_image


@pytest.fixture
def external(experiment, tmp_path, capsys):
    """An experiment, and the paths of external images at twice its size whose horizons are 0.1 too low."""
    run = experiment("generate.seeds=3", f"evaluate.external.other={tmp_path}")
    settings = [*ARGUMENTS.split(), "scenes.count=8", "generate.seeds=3", f"out={run.out}"]
    assert requests.run_command(argparse.Namespace(settings=settings)) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(table.columns[:4]) == ["file", "prompt", "seed", "target_y"] and len(table) == 9
    for row in table.itertuples():
        rgb = render_image(row.prompt, row.seed, row.target_y + 0.1, 2 * row.width, 2 * row.height)
        Image.fromarray(rgb).save(tmp_path / row.file)
    return run, [tmp_path / file for file in table["file"]]


def test_external_images_become_a_row_with_paired_differences(external):
    run, paths = external
    run.run()
    rows = pd.read_csv(run.out / "report/results.csv").set_index("variant")[["prompt", "seed", "target_y"]]
    assert rows.loc["other"].to_numpy().tolist() == rows.loc["placed"].to_numpy().tolist()
    assert float(run.table("control").loc["mixed-other", "Mean error"]) == pytest.approx(0.1, abs=0.02)
    difference = run.table("differences").loc["mixed-placed"]
    assert difference["B"] == "mixed-other" and float(difference["Mean error high"]) < -0.05

    Image.new("RGB", (128, 64)).save(paths[0])
    stale = {task.args["model"]["variant"] for task in run.tasks("generate") if not task.is_done(run.out)}
    assert stale == {"other"}


def test_missing_file_is_named_by_planning(external):
    run, paths = external
    paths[4].unlink()
    with pytest.raises(UserError, match=f"external.other=.* lacks 1 of .*{paths[4].name}"):
        run.plan()


def test_images_for_other_prompts_are_not_accepted(external):
    run, _ = external
    with pytest.raises(UserError, match="lacks 9 of"):
        replace(run, arguments=(*run.arguments, "generate.prompts=photographic")).plan()


def test_unreadable_image_or_other_aspect_ratio_is_named(external):
    run, paths = external
    Image.fromarray(np.zeros((64, 64, 3), np.uint8)).save(paths[0])
    with pytest.raises(UserError, match=f"{paths[0].name} is 64x64"):
        run.run("generate")
    paths[0].write_text("not an image")
    with pytest.raises(UserError, match=paths[0].name):
        run.run("generate")


@pytest.mark.parametrize(
    ("name", "message"),
    [("baseline", "name of a variant"), ("placed", "name of a variant"), ("other", "not a directory")],
)
def test_invalid_name_or_directory_is_rejected(experiment, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        experiment(f"evaluate.external.{name}={tmp_path / 'absent'}").plan()
