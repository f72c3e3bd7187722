import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from anchorcomp.data.anchor_table import read_photos, write_photos
from anchorcomp.utils.errors import UserError

CHROMIUM = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom
"""
MARKUP_TEXT = "=<script>alert(1)</script> $\\frac$ & co"


@pytest.fixture(scope="module")
def paper(experiment, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        return experiment(
            "variant=baseline,concat,paper,placed", "category=mixed,desert", "category_variant=paper",
            "generate.table3_seeds=4", "generate.table4_seeds=2", "generate.validation=paper",
            "generate.shard_size=20",
        ).run()  # fmt: skip


@pytest.fixture(scope="module")
def plain(experiment):
    return experiment().run()


def test_results_have_a_row_for_each_image_with_the_horizon_that_was_painted(plain):
    rows = pd.read_csv(plain.out / "report/results.csv")
    assert list(rows)[:7] == ["category", "variant", "prompt", "seed", "target_y", "horizon_y", "file"]
    assert sorted(plain.out / file for file in rows["file"]) == sorted(plain.out.glob("pictures/*/*/*"))
    assert len(rows) == 12 and (rows["horizon_y"] - rows["target_y"]).abs().max() < 0.03
    assert plain.table("control").loc["mixed-placed", "Mean error"] == pytest.approx(
        rows["error"].mean(), abs=1e-5
    )


def test_another_directory_and_shard_size_give_the_same_results_and_tables(plain, experiment):
    other = experiment("generate.shard_size=4").run()
    for file in [plain.out / "report/results.csv", *plain.out.glob("report/tables/*")]:
        assert (other.out / file.relative_to(plain.out)).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: stored["rows"].pop(1), r"1 missing \(.*1000-0.5.png\)"),
        (lambda stored: stored["rows"].append(stored["rows"][0]), r"1 repeated \(.*1000-0.25.png\)"),
        (lambda stored: stored["rows"][2].update(prompt="other"), r"1 stale \(.*1000-0.75.png\)"),
        (lambda stored: stored["rows"].reverse(), "do not match its features"),
        (lambda stored: stored.update(digest="older"), "is stale"),
    ],
)
def test_the_merge_refuses_faulty_rows_by_name_and_leaves_the_report_alone(plain, tmp_path, damage, message):
    run = replace(plain, out=shutil.copytree(plain.out, tmp_path / "copy"))
    file = run.out / "scores/mixed-placed-sweep-000000.json"
    stored = json.loads(file.read_text())
    damage(stored)
    file.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=f"{file.name}.*{message}"):
        run.run_task(*run.tasks("report"))
    assert (run.out / "report/results.csv").read_bytes() == (plain.out / "report/results.csv").read_bytes()


def test_a_report_before_evaluation_says_what_to_run(experiment):
    with pytest.raises(UserError, match=r"is missing. Run `anchorcomp evaluate`"):
        experiment().run("report")


def test_the_sweep_tells_control_from_a_constant_that_the_papers_one_target_rewards(paper):
    control = paper.table("control").apply(pd.to_numeric, errors="coerce")
    placed, constant = control.loc["mixed-placed"], control.loc["mixed-paper"]
    assert (
        placed["Slope"] == pytest.approx(1, abs=0.05)
        and placed["Shuffled targets"] > 10 * placed["Mean error"]
    )
    assert abs(constant["Slope"]) < 0.05 and constant["Shuffled targets"] == pytest.approx(
        constant["Mean error"], abs=0.01
    )
    assert control.loc["noise (control)", "Mean error"] > 0.15
    table3 = paper.table("table3")
    assert float(table3.loc["mixed-paper", "Judge's error"]) < 0.06
    assert table3.loc["noise (control)", "Detection"] == 1


@pytest.mark.parametrize("seed_count", [1, 2])
def test_tilt_and_skyline_are_measured_against_their_requests(experiment, seed_count):
    run = experiment("generate.shape_seeds=12", f"generate.seeds={seed_count}")
    run.run()
    row = run.table("shape").apply(pd.to_numeric, errors="coerce").loc["mixed-placed"]
    assert row["Median tilt error"] < 0.5
    assert row["Tilt slope"] == pytest.approx(1, abs=0.05)
    assert row["Skyline error"] < 0.01


def test_a_paired_difference_is_that_of_the_two_means_and_excludes_zero(paper):
    gap = paper.table("differences").reset_index().set_index(["A", "B"]).loc["mixed-placed", "mixed-paper"]
    errors = paper.table("control")["Mean error"]
    assert gap["Mean error"] == pytest.approx(errors["mixed-placed"] - errors["mixed-paper"], abs=1e-5)
    assert gap["Mean error low"] < gap["Mean error"] < gap["Mean error high"] < 0


def test_the_papers_tables_and_figures_are_written_with_published_rows_marked(paper):
    for name in ("table2", "table3", "table4", "table4-differences", "paper-sweep"):
        assert {path.suffix for path in paper.out.glob(f"report/tables/{name}.*")} == {".md", ".csv", ".tex"}
    assert {path.stem for path in paper.out.glob("report/figures/figure*")} == {
        "figure2",
        "figure3",
        "figure4",
    }
    assert paper.table("table3").loc["mixed-paper (published)", "Detection"] == 0.85
    assert list(paper.table("table4").loc["desert-paper", ["Steps", "Kept step", "Pictures"]]) == [
        "30",
        "20",
        2,
    ]
    assert (
        "generated at 128x64 and resized to 1024x536" in (paper.out / "report/tables/table3.tex").read_text()
    )


def test_table_2_summarises_the_horizons_that_were_found_at_each_step(paper):
    table = paper.table("table2")[["Step", "Detection", "Mean horizon", "Std", "Deviation"]]
    assert table.loc["mixed-paper (kept)"].tolist() == [20, 0.5, "0.3", "0.0", "0.033"]
    assert table.loc["mixed-paper"].to_numpy().tolist() == [
        [10, 0, *["n/a"] * 3],
        [30, 1, "0.3", "0.1", "0.1"],
    ]


def test_identical_variants_are_flagged_wherever_both_appear(paper, plain):
    warning = "mixed-baseline and mixed-concat generated identical images for 8 of the 8"
    for file in ("index.html", "tables/table3.md", "tables/table3.csv", "tables/table3.tex"):
        text = (paper.out / "report" / file).read_text()
        assert warning in text and "mixed-placed generated" not in text
    assert warning not in (paper.out / "report/tables/table4.md").read_text()


def test_without_dinov2_the_tones_are_given_and_the_rest_says_why_not(plain):
    quality = plain.table("quality")
    assert quality.loc["mixed-placed", "Kernel distance"] == "n/a"
    assert "evaluate.judge=dinov2" in quality.loc["mixed-placed", "Notes"]
    assert quality.loc["mixed photos (held out)", "Contrast"] == pytest.approx(0.16, abs=0.03)


def test_a_contact_sheet_marks_each_rows_target_where_its_horizon_is(plain):
    sheet = np.array(Image.open(plain.out / "report/figures/sweep-mixed-placed.png")).astype(int)
    ticks = (sheet == (255, 122, 0)).all(axis=2)
    left = np.flatnonzero(ticks.any(axis=0))[0]
    arrows = np.flatnonzero((sheet[:, left - 4] == (29, 36, 48)).all(axis=1))
    assert (np.diff(arrows) > 1).sum() == 2
    for row in np.flatnonzero(ticks[:, left]):
        assert np.abs(arrows - row).min() <= 2
        assert sheet[row - 5, left + 50, 2] > 180 > sheet[row + 5, left + 50, 2]  # sky above, ground below


def test_one_seed_one_target_no_training_and_no_held_out_photo_still_give_a_report(experiment):
    run = experiment("variant=baseline", "generate.seeds=1", "generate.targets=0.3").run("generate")
    write_photos(run.out, [photo for photo in read_photos(run.out) if photo.split == "train"])
    for task in run.tasks("evaluate") + run.tasks("report"):
        run.run_task(task)
    assert run.table("control").loc["mixed-baseline", ["Slope", "Mean error low"]].tolist() == ["n/a", ""]
    assert "No photo of mixed is held out" in run.table("quality")["Notes"].iloc[-1]


def test_tables_of_earlier_settings_are_removed(experiment):
    run = experiment("generate.seeds=2", "generate.fg_ratio=0.1,0.4").run()
    assert abs(run.table("steering").loc["mixed-placed", "Slope"]) < 0.01  # the painter ignores it
    replace(run, arguments=("generate.seeds=2",)).run()
    assert not [*run.out.glob("report/tables/steering.*"), *run.out.glob("report/figures/fg_ratio*")]


def test_users_text_stays_text(experiment, tmp_path):
    category = "=<b>$x^$"
    (tmp_path / "prompts.yaml").write_text(json.dumps({"categories": {category: [MARKUP_TEXT]}}))
    run = experiment(
        f"generate.prompts={tmp_path}/prompts.yaml", f"category={category}", "generate.seeds=1"
    ).run()
    rows = pd.read_csv(run.out / "report/results.csv")
    assert (rows.loc[0, "prompt"], rows.loc[0, "category"]) == (f"'{MARKUP_TEXT}", f"'{category}")
    page = (run.out / "report/index.html").read_text()
    assert category not in page and html.escape(category) in page


def test_the_page_needs_no_other_file_and_says_how_it_was_made(paper):
    page = (paper.out / "report/index.html").read_text()
    sources = re.findall(r'src="([^"]*)"', page)
    assert len(sources) > 9 and all(source.startswith("data:image/") for source in sources)
    assert "<link" not in page and "url(" not in page
    for fact in (
        "measured by the skyline",
        "The step kept has the lowest",
        "torch 2",
        "generate 0:00:12",
        "seeds: 4",
    ):
        assert fact in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("width", [1280, 500])
def test_a_browser_shows_every_image_and_the_page_fits_its_window(paper, tmp_path, width):
    probe = """<script>onload = () => document.title = JSON.stringify({
        broken: [...document.images].filter(image => !image.naturalWidth).length,
        overflow: Math.max(document.documentElement.scrollWidth - innerWidth, 0),
        rows: document.querySelector("#table-control").rows.length})</script>"""
    (tmp_path / "index.html").write_text((paper.out / "report/index.html").read_text() + probe)
    flags = [*CHROMIUM.split(), f"--user-data-dir={tmp_path}/profile", f"--window-size={width},900"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, (tmp_path / "index.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert json.loads(re.search("<title>(.*)</title>", page)[1]) == {"broken": 0, "overflow": 0, "rows": 7}


def test_the_page_explains_its_rows_and_ranks_the_worst_images_first(paper):
    page = html.unescape((paper.out / "report/index.html").read_text())
    assert "The base model with no adapter" in page and "lower is better" in page
    rows = pd.read_csv(paper.out / "report/results.csv").query("suite == 'sweep' and horizon_conf > 0")
    rows = rows.query("category == 'mixed' and variant == 'paper'")
    files = re.findall(r'href="\.\./(pictures/mixed-paper/sweep/[^"]*)"', page)[:6]
    assert rows.set_index("file")["error"][files].tolist() == pytest.approx(
        rows["error"].nlargest(6).tolist()
    )
    assert set(paper.table("prompts")["Prompt"]) >= set(rows["prompt"])


def test_the_report_holds_no_absolute_path(experiment, tmp_path):
    prompts_path = tmp_path / "private name" / "prompts.txt"
    prompts_path.parent.mkdir()
    prompts_path.write_text("desert\n")
    run = experiment(f"generate.prompts={prompts_path}", "generate.seeds=1").run()
    for path in [run.out / "report/index.html", *run.out.glob("report/tables/*")]:
        assert not re.search(rf"private name|{tmp_path.parent.name}", path.read_text())
    assert "prompts: prompts.txt" in (run.out / "report/index.html").read_text()


def test_a_missing_validation_table_is_named(plain, tmp_path):
    run = replace(plain, out=shutil.copytree(plain.out, tmp_path / "copy"))
    (run.out / "adapters/mixed-placed/validation.csv").unlink()
    with pytest.raises(UserError, match=r"validation\.csv is missing or damaged"):
        run.run_task(*run.tasks("report"))
