"""The pooled table of a sweep, display names, the ranked images, external adapters and `compare`."""

import html
import re
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from anchorcomp.cli import compare
from anchorcomp.config.loader import load_settings
from anchorcomp.sampling.metadata import read_metadata
from anchorcomp.utils.errors import UserError

STORED = Path(__file__).parents[2] / "stored/version-0.2.0"


@pytest.fixture(scope="module")
def sweep(experiment):
    arguments = ("train.seed=0,1", "train.warmup=1,2", "generate.seeds=2", "generate.targets=0.3,0.6")
    return experiment(
        *arguments,
        "variant=placed,baseline",
        "evaluate.labels.placed=Ours & <b>",
        "evaluate.labels.baseline=海",
    ).run()


def run_compare(output_directory, *directories):
    compare.run_command(Namespace(directories=list(map(str, directories)), to=output_directory))
    return {path.stem: pd.read_csv(path, keep_default_na=False) for path in output_directory.glob("*.csv")}


def test_sweep_table_has_settings_as_columns_and_seeds_in_its_intervals(sweep):
    table = sweep.table("sweep")
    assert list(table.index) == ["Ours & <b>", "Ours & <b>", "海"]
    assert list(table["train.warmup"]) == ["1", "2", ""] and list(table["Training seeds"]) == ["2", "2", ""]
    seeds = sweep.table("control").loc[[f"Ours & <b> (warmup=1, seed={seed})" for seed in (0, 1)]]
    pooled = table.iloc[0]
    assert pooled["Mean error"] == pytest.approx(seeds["Mean error"].mean(), abs=1e-5)
    assert pooled["Mean error low"] < 0.03 and pooled["Mean error high"] > 0.08  # each seed's is narrow
    assert float(table.iloc[2]["Minus the best"]) > 0.05


def test_labels_change_only_the_report(sweep):
    page = (sweep.out / "report/index.html").read_text()
    assert "<strong>Ours &amp; &lt;b&gt; (warmup=1)</strong>" in page
    assert "Model 5 is 海." in page  # the charts' font lacks the glyph
    relabelled = replace(sweep, arguments=(*sweep.arguments, "evaluate.labels.placed=Mine"))
    steps = relabelled.plan()
    assert {task.stage for step in steps for task in step.tasks if not task.is_done(sweep.out)} == {"report"}
    with pytest.raises(UserError, match="Did you mean placed"):
        load_settings([f"out={sweep.out}", "evaluate.labels.plcaed=Mine"])


def test_every_image_is_ranked_with_its_skyline(sweep):
    assert 'href="images/mixed-baseline-worst.html"' in (sweep.out / "report/index.html").read_text()
    page = html.unescape((sweep.out / "report/images/mixed-baseline-worst.html").read_text())
    rows = pd.read_csv(sweep.out / "report/results.csv").query("variant == 'baseline'").set_index("file")
    ranked = rows.loc[re.findall(r'src="\.\./\.\./([^"]+)"', page)]
    assert len(ranked) == len(rows) and ranked["error"].is_monotonic_decreasing
    heights = [float(height) for height in re.findall(r'<path d="M\S+ ([\d.]+)L', page)]
    assert heights == pytest.approx(list(ranked["horizon_y"]), abs=0.05)


def test_adapter_from_elsewhere_generates_with_its_own_base_and_sampler(tiny, run_stages, tmp_path):
    other = shutil.copytree(STORED / "experiment", tmp_path / "other")
    arguments = [*tiny, "scenes.count=4", f"base={other / 'base'}", "variant=baseline", "generate.seeds=1"]
    arguments += [f"out={tmp_path / 'out'}", f"evaluate.external.old={other}/adapters/mixed-placed"]
    run_stages("evaluate", *arguments)
    metadata = read_metadata(tmp_path / "out/pictures/mixed-old/sweep/1000-0.3.png")
    assert metadata["adapter"].endswith("other/adapters/mixed-placed") and metadata["sampler"]["prime"] > 0
    assert (tmp_path / "out/scores/mixed-old-sweep-000000.json").exists()
    with pytest.raises(UserError, match=r"external\.old=.* has condition=layout"):
        run_stages("evaluate", *arguments, f"evaluate.external.old={STORED}/layout/adapters/mixed-placed")


def test_compare_pairs_models_and_lists_the_settings_that_made_each_report(sweep, experiment, tmp_path):
    other = experiment("generate.seeds=2", "generate.targets=0.3,0.6", "train.learning_rate=0.5").run()
    tables = run_compare(tmp_path / "comparison", sweep.out, other.out)
    results = tables["results"].set_index("Model")
    assert results.loc["Ours & <b> (warmup=1)", "Mean error"] == pytest.approx(
        sweep.table("sweep")["Mean error"].iloc[0], abs=1e-5
    )
    expected = results["Mean error"]["mixed-placed"] - results["Mean error"]["海"]
    difference = tables["differences"].set_index("B").loc[f"{sweep.out.name}: 海"]
    assert difference["Mean error"] == pytest.approx(expected, abs=1e-5)
    settings = tables["settings"].set_index("Setting")
    assert list(settings.loc["train.seed"][:2]) == ["0,1", "0"] and "train.steps" not in settings.index
    assert str(sweep.out.parent) not in (tmp_path / "comparison/index.html").read_text()

    tables = run_compare(tmp_path / "comparison", other.out, STORED / "experiment")
    assert set(tables["differences"]["Mean error"]) == {"n/a"}
    assert "do not all have the same prompts" in tables["results"]["Notes"][0]


@pytest.mark.parametrize(
    ("other", "output_name", "message"),
    [
        ("absent", "new", "absent has no finished report"),
        ("layout", "new", "layout has condition=layout"),
        ("experiment", "", "is not an earlier comparison"),
    ],
)
def test_compare_refuses_unusable_directories(sweep, tmp_path, other, output_name, message):
    (tmp_path / "results.csv").write_text("the user's")
    with pytest.raises(UserError, match=message):
        run_compare(tmp_path / output_name, sweep.out, STORED / other)
