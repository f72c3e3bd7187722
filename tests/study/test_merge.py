import json

import pytest

from anchorcomp.evaluation.statistics import Missing
from anchorcomp.report.table import format_csv
from anchorcomp.study import merge as merge_module
from anchorcomp.study.responses import MAX_BYTES
from anchorcomp.utils.errors import UserError

FOLLOWS, BETTER = "Follows the request", "Better image"
PLACED, PAPER, LORA = "mixed-placed", "mixed-paper", "mixed-lora"


@pytest.fixture
def study(experiment):
    return experiment.write_study()[0]


def merge_files(experiment, *paths):
    return {
        result.path.name: result
        for result in merge_module.merge_responses(
            experiment.output_directory, paths or [experiment.response_directory]
        )
    }


def merge_raters(experiment, study, raters=("ana", "ben", "cy")):
    merge_files(experiment, *(experiment.write_response(study, rater) for rater in raters))


def test_study_without_responses_adds_no_tables(experiment, study):
    assert experiment.build_tables() == {}


def test_scripted_answers_give_the_expected_statistics(experiment, study):
    def answer_inversely(pair):
        accurate = experiment.answer_accurately(pair)
        heights = [y + 0.1 for y in accurate["horizons"]]
        return {"horizons": heights, "better": "tie", "follows": "ab"[accurate["follows"] == "a"]}

    experiment.write_response(study, "dee", rule=answer_inversely)
    merge_files(experiment)
    merge_raters(experiment, study)
    wins = experiment.get_cells("study-wins", keys=3)
    assert wins[FOLLOWS, PLACED, PAPER] == wins[FOLLOWS, PAPER, LORA] == [3, 9, 0, 3, 0.75]
    assert wins[BETTER, PLACED, PAPER] == [3, 0, 12, 0, 0.5]
    assert wins[BETTER, PLACED, LORA] == [3, 0, 3, 9, 0.125]
    metrics = experiment.get_cells("study-metrics")
    assert metrics["error"][0] == -0.5 and metrics["contrast"][1] == pytest.approx(0.75**0.5)
    assert isinstance(metrics["horizon_conf"][0], Missing)
    assert set(metrics) == {"horizon_y", "horizon_conf", "error", "contrast"}
    count, presence, correlation, distance, close_fraction = experiment.get_cells("study-horizons")["skyline"]
    assert (count, presence, distance, close_fraction) == pytest.approx(
        (72, 1, 0.025, 0.75)
    ) and 0.9 < correlation < 1
    assert experiment.get_cells("study-control")[LORA] == pytest.approx([24, 0.275, 0.25, 0])
    agreement = experiment.get_cells("study-agreement")
    assert agreement[FOLLOWS][::2] == [9, 0.5] and agreement["Height of the horizon"][::2] == [18, 0.5]
    assert "Every answer is the same" in agreement["Whether there is a horizon"][1].reason


def test_no_horizon_answer_is_not_treated_as_a_height(experiment, study):
    def answer_none_for_lora(pair):
        heights = ["none" if p.model == LORA else experiment.get_row(p)["horizon_y"] for p in pair]
        return experiment.answer_accurately(pair) | {"horizons": heights}

    merge_files(
        experiment, *(experiment.write_response(study, rater, rule=answer_none_for_lora) for rater in "abc")
    )
    assert experiment.get_cells("study-horizons")["skyline"] == pytest.approx([54, 2 / 3, 1, 0, 1])
    assert experiment.get_cells("study-control")[LORA] == [18, 0.5, 0.25, 1]
    assert experiment.get_cells("study-agreement")["Whether there is a horizon"] == [18, 1, 1]


def test_too_few_raters_give_counts_and_a_reason(experiment, study):
    merge_raters(experiment, study, ["ana"])
    assert "two or more raters" in experiment.get_cells("study-agreement")[FOLLOWS][1].reason
    merge_raters(experiment, study, ["ben"])
    *counts, win_rate = experiment.get_cells("study-wins", keys=3)[FOLLOWS, PLACED, LORA]
    assert counts == [3, 6, 0, 0] and "3 or more raters, and has them from 2" in win_rate.reason
    assert experiment.get_cells("study-agreement")[FOLLOWS] == [9, 1, 1]


def test_response_without_answers_gives_zero_counts(experiment, study):
    assert (
        merge_files(experiment, experiment.write_response(study, "ana", answered_pairs=0))["ana.json"].status
        == "partial"
    )
    assert experiment.get_cells("study-wins", keys=3)[FOLLOWS, PLACED, LORA][:4] == [0, 0, 0, 0]


def test_each_file_gets_a_status_and_is_not_modified(experiment, study):
    content = experiment.write_response(study, "ana").read_text()
    experiment.write_response(study, "ana", "z-ana-earlier.json", answered_pairs=2, revision=9)
    experiment.write_response(study, "ben", answered_pairs=4)
    others = {
        "copy.txt": content.replace("\n", "\r\n").encode("utf-8-sig"),
        "other-study.json": content.replace(study.id, "0123456789").encode(),
        "newer.json": content.replace('"version": 1', '"version": 2').encode(),
        "settings.json": b'{"version": 1}',
        "photo.jpg": b"\xff\xd8\xff\xe0",
        "answers.zip": b"PK\x03\x04",
        "page.html": b"<!doctype html>",
        "huge.json": b" " * (MAX_BYTES + 1),
        "nested.json": b"[" * 100_000,
        "cut.json": content[:300].encode(),
        "empty.json": b"",
    }
    for name, data in others.items():
        (experiment.response_directory / name).write_bytes(data)
    before = {path: path.read_bytes() for path in experiment.response_directory.iterdir()}
    results = merge_files(experiment)
    assert {name: result.status for name, result in results.items()} == {
        **dict.fromkeys(others, "foreign"),
        **dict.fromkeys(["copy.txt", "z-ana-earlier.json"], "repeated"),
        **dict.fromkeys(["cut.json", "empty.json"], "damaged"),
        "ana.json": "complete",
        "ben.json": "partial",
    }
    assert "16 of 36" in results["ben.json"].message and "ana.json" in results["copy.txt"].message
    assert "0123456789" in results["other-study.json"].message
    assert {path: path.read_bytes() for path in experiment.response_directory.iterdir()} == before
    assert len(list(experiment.output_directory.glob("study/private/*/answers/*"))) == 3
    wins = experiment.get_cells("study-wins", keys=3)
    assert sum(sum(cells[1:4]) for key, cells in wins.items() if key[0] == FOLLOWS) == 9 + 4


@pytest.mark.parametrize(
    "entry",
    [
        {"horizons": [1.5, 0.5]},
        {"horizons": [float("nan"), 0.5]},
        {"horizons": [True, 0.5]},
        {"horizons": [0.5]},
        {"better": "left"},
        {"pair": 1},
        {"pair": [0]},
        {"extra": 1},
    ],
)
def test_invalid_answer_values_mark_a_file_damaged(experiment, study, entry):
    path = experiment.write_response(study, "ana")
    content = json.loads(path.read_text())
    content["answers"][0] |= entry
    path.write_text(json.dumps(content))
    assert merge_files(experiment)["ana.json"].status == "damaged" and experiment.build_tables() == {}


@pytest.mark.parametrize("order", [1, -1])
def test_latest_revision_counts_in_either_merge_order(experiment, study, order):
    paths = [
        experiment.write_response(study, "ana", "early.json", answered_pairs=2, revision=9),
        experiment.write_response(study, "ana"),
    ]
    results = [merge_files(experiment, path) for path in paths[::order]]
    assert any(result.status == "repeated" for result in results[1].values())
    assert experiment.get_cells("study-wins", keys=3)[FOLLOWS, PLACED, LORA][:2] == [3, 3]
    assert "merged before" in merge_files(experiment, paths[1])["ana.json"].message


def test_raters_with_the_same_name_both_count_with_a_note(experiment, study):
    experiment.write_response(study, "ana")
    experiment.write_response(study, "ben", name=" ANA")
    assert all("2 raters have this name" in result.message for result in merge_files(experiment).values())
    assert experiment.get_cells("study-extent")["sweep"][0] == 2


def test_damaged_stored_response_is_reported_and_restored_by_merging(experiment, study):
    merge_raters(experiment, study, ["ana"])
    (stored_path,) = experiment.output_directory.glob("study/private/*/answers/*")
    stored_path.write_text("")
    assert experiment.get_cells("study-files")[""][2] == "damaged"
    merge_raters(experiment, study, ["ana"])
    assert [cells[2] for cells in experiment.get_cells("study-files").values()] == ["complete"]


def test_answers_to_regenerated_images_are_excluded(experiment, study):
    merge_raters(experiment, study)
    experiment.generate_images(lora=200)
    wins = experiment.get_cells("study-wins", keys=3)
    assert wins[FOLLOWS, PLACED, LORA][:4] == [0, 0, 0, 0] and wins[FOLLOWS, PLACED, PAPER][:2] == [3, 9]
    assert experiment.get_cells("study-extent")["sweep"] == [3, 9, 6]
    assert experiment.get_cells("study-control")[LORA][0] == 0
    experiment.generate_images(lora=200, placed=200)
    assert list(experiment.build_tables()) == ["study-extent", "study-files"]
    experiment.generate_images()
    assert experiment.get_cells("study-extent")["sweep"] == [3, 9, 0]


def test_two_studies_have_separate_rows(experiment, study):
    other, _ = experiment.write_study(seed=1)
    experiment.write_response(study, "ana")
    experiment.write_response(other, "ben")
    results = merge_files(experiment)
    raters = {row[0]: row[1] for row in experiment.build_tables()["study-files"].rows}
    senders = {result.message.partition(".")[0] for result in results.values()}
    assert senders == {f"From Ana (rater {raters[study.id]})", f"From Ben (rater {raters[other.id]})"}


def test_rater_name_is_printed_and_not_in_the_report(experiment, study):
    (result,) = merge_files(
        experiment, experiment.write_response(study, "ana", name="Ana Lee\x1b\n\ud800é")
    ).values()
    assert result.message.startswith("From Ana Lee é (rater ")
    assert not any("Ana" in format_csv(table) for table in experiment.build_tables().values())


def test_invalid_path_or_too_many_files_store_nothing(experiment, study, monkeypatch):
    valid_path = experiment.write_response(study, "ana")
    with pytest.raises(UserError, match="typo does not exist"):
        merge_files(experiment, valid_path, experiment.response_directory / "typo")
    monkeypatch.setattr(merge_module, "MAX_FILES", 10)
    with pytest.raises(UserError, match="over 10 files"):
        merge_files(experiment, valid_path, experiment.output_directory)
    assert experiment.build_tables() == {}
