import json
import shutil
import socket
from dataclasses import replace

import huggingface_hub
import pytest

from anchorcomp.detectors import dinov2
from anchorcomp.evaluation import scoring, weights
from anchorcomp.utils.errors import UserError

PAPER_TABLES = ("generate.seeds=1", "generate.table3_seeds=3")


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """An empty model cache, and a failure at any attempt to connect."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("A connection was opened."))


def test_image_from_other_weights_is_rejected(experiment):
    run = experiment().run("generate")
    with pytest.raises(
        UserError, match=r"1000-0.25.png is missing, damaged, or generated with other weights"
    ):
        replace(run, weights="second").run("evaluate")


def test_image_copied_to_another_name_is_rejected(experiment):
    run = experiment().run("generate")
    directory = run.out / "pictures/mixed-placed/sweep"
    shutil.copy(directory / "1000-0.25.png", directory / "1003-0.5.png")
    with pytest.raises(UserError, match=r"1003-0.5.png"):
        run.run("evaluate")


def test_photo_scores_do_not_depend_on_generated_images(experiment):
    run = experiment().run("generate", "evaluate")
    changed = replace(run, weights="second", arguments=("variant=lora,placed", "generate.seeds=9"))
    assert [task.shard for task in changed.tasks("evaluate") if task.is_done(run.out)] == ["photos", "noise"]
    rows = json.loads((run.out / "scores/photos.json").read_text())["rows"]
    assert [row["file"] for row in rows] == ["0.png", "1.png", "2.png", "3.png"]  # the held-out ones


def test_missing_or_broken_weights_affect_only_their_column(experiment, offline, tmp_path):
    pytest.importorskip("pyiqa")
    (tmp_path / "niqe.mat").write_text("not a matrix")
    run = experiment(*PAPER_TABLES, f"evaluate.niqe_weights={tmp_path}/niqe.mat").run()
    row = run.table("table3").loc["mixed-placed"]
    assert (row["CLIP score"], row["NIQE"]) == ("n/a", "n/a")
    assert "anchorcomp prefetch" in row["Notes"] and "niqe.mat did not load" in row["Notes"]
    assert float(row["Sharpness"]) > 0


def test_scores_become_stale_when_weights_are_downloaded(experiment, offline, tmp_path):
    run = experiment(*PAPER_TABLES)
    before = run.tasks("evaluate")[-1].digest
    repository = tmp_path / "hub" / f"models--{weights.CLIP_MODELS['openai'][1].replace('/', '--')}"
    for name, text in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/{weights.CLIP_FILE}": ""}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    assert run.tasks("evaluate")[-1].digest != before


@pytest.mark.parametrize("compute_value", [lambda: 1 / 0, lambda: float("nan")])
def test_metric_that_fails_on_one_image_has_no_mean(experiment, offline, monkeypatch, compute_value):
    monkeypatch.setitem(
        scoring.LOADERS,
        "clip_score",
        lambda _: lambda _, sample: compute_value() if "ocean" in sample.prompt else 0.3,
    )
    run = experiment(*PAPER_TABLES, f"evaluate.clip_weights={__file__}", "evaluate.clip_model=toy").run()
    table = run.table("table3")
    assert table.loc["mixed-placed", "CLIP score"] == "n/a"
    assert "CLIP score: On 1 of 3 images: The metric" in table.loc["mixed-placed", "Notes"]
    assert table.loc["noise (control)", "CLIP score"] == "0.3"


def test_dinov2_encodes_each_image_once_and_gives_all_quality_metrics(experiment, monkeypatch):
    try:
        dinov2.load_backbone()
    except UserError as error:
        pytest.skip(str(error))
    batch_sizes, encode = [], dinov2.encode_pixels
    monkeypatch.setattr(
        dinov2, "encode_pixels", lambda pixels: batch_sizes.append(len(pixels)) or encode(pixels)
    )
    arguments = (
        "generate.prompts=words",
        "generate.seeds=5",
        "generate.targets=0.5",
        "evaluate.classifier_photos=4",
    )
    run = experiment("evaluate.judge=dinov2", *arguments).run()
    assert sum(batch_sizes) == 5 + 2 + 4 + 4  # images, noise, held-out photos, and a photo of each category
    quality = run.table("quality").loc["mixed-placed"]
    assert 0 < float(quality["Seed distance"]) < 0.5
    assert float(quality["Category accuracy"]) >= 0.5
    assert float(quality["Kernel distance"]) < 30  # the images and photos have one renderer
    assert "chance is 0.25" in (run.out / "report/tables/quality.md").read_text()
    assert run.table("control").loc["mixed-placed", "Mean error"] < 0.03
