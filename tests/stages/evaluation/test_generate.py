import json
import subprocess
import sys
from dataclasses import asdict, replace
from unittest.mock import Mock

import pytest

from anchorcomp.sampling.metadata import read_metadata


def list_images(run):
    return sorted((run.out / "pictures").rglob("*.png"))


def test_image_metadata_has_all_generation_inputs(experiment):
    run = experiment().run("generate")
    metadata = read_metadata(run.out / "pictures/mixed-placed/sweep/1001-0.75.png")
    assert metadata.items() >= {"prompt": "desert at noon", "seed": 1001, "width": 128, "height": 64}.items()
    assert metadata["anchor"] == {
        "horizon_y": 0.75,
        "horizon_conf": 0.9,
        "avg_saliency": 0.3,
        "fg_ratio": 0.15,
    }
    assert metadata["sampler"] == asdict(run.settings.variants["placed"].sampler)
    assert metadata["adapter"] == "../../../adapters/mixed-placed"


def test_a_failed_write_of_the_last_batch_fails_the_task(experiment, monkeypatch):
    run = experiment("generate.batch=12", "generate.shard_size=12")
    monkeypatch.setattr("anchorcomp.stages.generate.write_image", Mock(side_effect=OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        run.run("generate")


def test_batches_do_not_depend_on_shard_size(experiment):
    small, large = (experiment("generate.batch=5", f"generate.shard_size={size}") for size in (1, 13))
    assert small.run("generate").batches == large.run("generate").batches
    assert [len(batch) for batch in small.batches] == [5, 5, 2]


@pytest.mark.parametrize("remaining_fraction", [None, 0, 0.5], ids=["deleted", "emptied", "truncated"])
def test_retry_regenerates_the_batch_and_writes_only_the_damaged_image(experiment, remaining_fraction):
    run = experiment().run("generate")
    first_batches, before = list(run.batches), {path: path.stat().st_ino for path in list_images(run)}
    damaged = run.out / "pictures/mixed-placed/sweep/1001-0.25.png"
    content = damaged.read_bytes()
    if remaining_fraction is None:
        damaged.unlink()
        assert [task.is_done(run.out) for task in run.tasks("generate")] == [False, True]
    else:
        damaged.write_bytes(content[: int(remaining_fraction * len(content))])
    for task in run.tasks("generate"):
        run.run_task(task)
    assert run.batches == [*first_batches, first_batches[1]]
    assert damaged.read_bytes() == content
    assert all(path.stat().st_ino == inode for path, inode in before.items() if path != damaged)


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "second"},
        {"arguments": ("variants.placed.sampler.steps=3",)},
        {"arguments": ("generate.width=64",)},
        {"arguments": ("generate.prompts=words",)},
    ],
)
def test_images_are_regenerated_when_weights_or_settings_change(experiment, change):
    run = experiment().run("generate")
    assert sum(map(len, replace(run, batches=[], **change).run("generate").batches)) == 12


def test_more_seeds_generate_only_the_new_images(experiment):
    extended = replace(experiment().run("generate"), batches=[], arguments=("generate.seeds=6",)).run(
        "generate"
    )
    assert {seed for batch in extended.batches for seed, _ in batch} == {1004, 1005}


def test_steered_suite_changes_one_anchor_field(experiment):
    run = experiment("generate.seeds=1", "generate.avg_saliency=0.1,0.6").run("generate")
    anchors = [tuple(asdict(anchor).values()) for _, anchor in run.batches[-1]]
    assert anchors == [(0.5, 0.9, 0.1, 0.15), (0.5, 0.9, 0.6, 0.15)]


def test_queued_task_ignores_edits_to_the_prompt_file(experiment, tmp_path):
    file = tmp_path / "prompts.yaml"
    file.write_text("categories: {lake: [a lake]}")
    run = experiment(f"generate.prompts={file}")
    task = run.tasks("generate")[0]
    file.write_text("categories: {lake: [a pond]}")
    written = run.run_task(replace(task, args=json.loads(json.dumps(task.args))))
    assert {read_metadata(path)["prompt"] for path in written} == {"a lake"}
    assert run.tasks("generate")[0].digest != task.digest


def test_planning_imports_no_heavy_modules(tmp_path):
    script = f"""
import sys
from anchorcomp.config.loader import load_settings
from anchorcomp.stages.plan import plan_experiment
arguments = ["preset=paper-mini", "scenes.count=40", "evaluate.judge=skyline", "out={tmp_path}"]
plan_experiment(load_settings(arguments))
sys.exit(", ".join(sys.modules.keys() & {{"torch", "pandas", "cv2", "matplotlib"}}) or 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
