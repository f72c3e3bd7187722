"""`evaluate.metrics=module:function`."""

import sys

import pandas as pd
import pytest

from anchorcomp.data.images import read_image
from anchorcomp.utils.errors import UserError

SOURCE = """
def brightness(image, sample):
    value = image.mean()
    image[:] = 0
    return value

def target(image, sample):
    return sample.target_y + (0 if image.any() else 1)

def detect(image):
    return 0.25

def in_pixels(image):
    return len(image) // 2

def unreliable(image, sample):
    return {1000: 0.5}[sample.seed]
"""


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    """The file of the module `user_metrics`, in the working directory."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "user_metrics.py"
    path.write_text(SOURCE)
    yield path
    sys.modules.pop("user_metrics", None)


def test_function_becomes_a_column_with_intervals_and_paired_differences(experiment, module_path):
    references = ",".join(f"user_metrics:{name}" for name in ("brightness", "target", "unreliable"))
    detectors = "evaluate.detectors=user_metrics:detect,user_metrics:in_pixels"
    run = experiment(
        f"evaluate.metrics={references}", detectors, "variant=placed,baseline", "generate.seeds=3"
    ).run()
    rows = pd.read_csv(run.out / "report/results.csv")
    assert rows["brightness"][0] == pytest.approx(read_image(run.out / rows["file"][0]).mean())
    assert rows["target"].equals(rows["target_y"])
    means = rows.groupby("variant")["brightness"].mean()
    quality = run.table("quality").loc["mixed-placed"]
    low, value, high = (float(quality[f"brightness{suffix}"]) for suffix in (" low", "", " high"))
    assert low < value < high and value == pytest.approx(means["placed"], abs=1e-3)
    assert float(quality["detect_error"]) == pytest.approx(0.25) and "detect_error high" in quality
    assert (
        quality["in_pixels_error"] == "n/a" and "returned 32, and must return a fraction" in quality["Notes"]
    )
    difference = float(run.table("differences").loc["mixed-placed", "brightness"])
    assert difference == pytest.approx(means["placed"] - means["baseline"], abs=1e-3)
    assert (
        quality["unreliable"] == "n/a" and "On 6 of 9 images: The metric failed (KeyError" in quality["Notes"]
    )


def test_editing_the_module_invalidates_scores_and_not_images(experiment, module_path):
    run = experiment("evaluate.metrics=user_metrics:brightness")
    before = {stage: run.tasks(stage)[-1].digest for stage in ("generate", "evaluate")}
    module_path.write_text(SOURCE.replace("mean", "max"))
    assert [stage for stage, digest in before.items() if run.tasks(stage)[-1].digest != digest] == [
        "evaluate"
    ]
    assert "user_metrics" not in sys.modules


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("user_metrics", "must be module:function"),
        ("absent.metrics:brightness", "no module absent.metrics"),
        ("user_metrics.child:brightness", "no module user_metrics.child"),
        ("user_metrics:brightnes", "does not define brightnes"),
        ("user_metrics:error", "already have a column error"),
        ("user_metrics:target,other:target", "already have a column target"),
        ("broken:score", "broken.py has a syntax error"),
    ],
)
def test_invalid_reference_is_rejected_by_planning(experiment, module_path, value, message):
    module_path.with_name("broken.py").write_text("def score(")
    with pytest.raises(UserError, match=message):
        experiment(f"evaluate.metrics={value}").plan()
