"""`anchorcomp study` on a real experiment."""

import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from anchorcomp.cli.main import main
from anchorcomp.config.loader import save_settings
from anchorcomp.study.key import read_studies
from anchorcomp.study.responses import FORMAT


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def test_merged_answers_appear_in_this_and_later_reports(trained, run_stages, tmp_path, capsys):
    out, response_directory = shutil.copytree(trained.output_directory, tmp_path / "out"), tmp_path / "in=box"
    save_settings(replace(trained, out=str(out)))
    out_argument, page = f"out={out}", out / "report" / "index.html"
    assert "generate mixed-placed is not done" in run_command("study", "write", out_argument)
    run_stages("all", out_argument)
    assert "has no study" in run_command("study", "merge", out_argument)
    assert f"give it as out={out}" in run_command("study", "write", out)
    assert run_command("study", "write", "--pairs", 6, out_argument) == 0
    (study,) = read_studies(out).values()
    assert f"study-{study.id}.html" in capsys.readouterr().out

    response_directory.mkdir()
    (response_directory / "letter.txt").write_text("Here they are.")
    assert "No file has answers" in run_command("study", "merge", response_directory, out_argument)
    assert "Blind study" not in page.read_text()
    placed_choices = ["ab"[second.model == "mixed-placed"] for _, second in study.pairs]
    answers = [
        {"pair": number, "left": "a", "horizons": [0.4, "none"], "better": "tie", "follows": choice}
        for number, choice in enumerate(placed_choices)
    ]
    for rater in "abc":
        response = {
            "study": study.id,
            "rater": rater,
            "name": f"<i>{rater}",
            "revision": 1,
            "answers": answers,
        }
        (response_directory / f"{rater}.json").write_text(
            json.dumps({"format": FORMAT, "version": 1, **response})
        )
    assert run_command("study", "merge", response_directory, out_argument) == 0
    assert f"foreign  {response_directory / 'letter.txt'}" in capsys.readouterr().out
    wins = pd.read_csv(out / "report" / "tables" / "study-wins.csv")
    assert wins[["A", "Win rate of A"]].to_numpy().tolist() == [["mixed-placed", 1], ["mixed-placed", 0.5]]

    shutil.rmtree(response_directory)
    shutil.rmtree(out / "report")
    run_stages("report", out_argument)
    assert "table-study-wins" in page.read_text()
    assert "<i>a" not in page.read_text() and "&lt;i&gt;a" not in page.read_text()


@pytest.mark.parametrize("argument", ["variant=placed", "config=other.yaml"])
def test_merge_rejects_settings_that_change_the_experiment(tmp_path, argument):
    assert "merge takes no setting but out= and preset=" in run_command(
        "study", "merge", argument, f"out={tmp_path}"
    )
