"""Each benchmark at toy size, in this process. coco and faults run beside the tests of what they measure."""

import csv
import json
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from anchorcomp.cli.main import main
from anchorcomp.composition.types import Anchor, Detection
from anchorcomp.config.loader import load_settings, save_settings
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.evaluation.scores import Scores
from benchmarks import cluster, detectors, exact, extraction, family_costs
from benchmarks.speed import __main__ as speed
from benchmarks.speed import architectures, commands, ours, parts, peers, pipelines, refiner, workload
from benchmarks.speed.quality import comparison, contestants, experiment, search
from benchmarks.speed.results import Ratio, ResultStore, format_ratio


@pytest.fixture
def run_benchmark(monkeypatch, capsys, tmp_path):
    """Run a benchmark's `main` in an empty directory, and return its output."""
    monkeypatch.chdir(tmp_path)

    def run_main(module, arguments=""):
        monkeypatch.setattr(sys, "argv", ["benchmark", *arguments.split()])
        module.main()
        return capsys.readouterr().out

    return run_main


def run_anchorcomp(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert exit_info.value.code == 0


def test_every_benchmark_has_a_test():
    names = {path.stem for path in Path(exact.__file__).parent.glob("[!_]*")}
    assert names == {
        "cluster",
        "coco",
        "detectors",
        "exact",
        "extraction",
        "family_costs",
        "faults",
        "gpu_check",
        "speed",
    }


@pytest.fixture
def run_speed(run_benchmark, base_of, monkeypatch):
    """Run the speed benchmark in this process, and return the rows of ratios.csv by work and peer."""

    def run_in_this_process(*call):
        function, *args = pickle.loads(pickle.dumps(call))
        return function(*args), 0

    monkeypatch.setattr(parts, "run_in_new_process", run_in_this_process)
    monkeypatch.setattr(speed, "CPU_SIZES", ((64, 32), (64, 32)))

    def run_parts(arguments):
        run_benchmark(speed, f"--configs {base_of()} --repeats 1 --out . {arguments}")
        rows = csv.DictReader(Path("ratios.csv").read_text().splitlines())
        return {(row["work"], row["peer"]): row for row in rows}

    return run_parts


def test_speed_writes_a_ratio_for_each_comparison(run_speed, monkeypatch):
    def run_python(_, flag, source, *arguments):
        return exec(source, {}) if flag == "-c" else run_anchorcomp(*arguments)

    def load_toy_settings(arguments):
        overrides = "scenes.width=128 scenes.height=64 variants.placed.sampler.steps=1 refine.strengths=0.05"
        return load_settings([*arguments, *overrides.split()])

    for module in (ours, refiner, architectures):
        monkeypatch.setattr(module, "load_settings", load_toy_settings)
    toy_klein = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 8}
    monkeypatch.setattr(architectures, "KLEIN_4B", architectures.KLEIN_4B | toy_klein)
    monkeypatch.setattr(workload, "MATRIX_SIZE", 64)
    monkeypatch.setattr(commands, "_run_command", run_python)
    monkeypatch.setattr(commands, "PROMPT_COUNT", 2)
    monkeypatch.setattr(peers, "AUTHORS_STEP_COUNT", 1)
    rows = run_speed(f"--only {' '.join(name for name in parts.PARTS if name != 'quality')}")
    assert {"train", "generate", "draw", "draw, 2 prompts", "upscale 2x"} <= {work for work, _ in rows}
    assert rows["train klein 4B (reduced)", "tuned peft LoRA"]["target"] == "1.6"
    assert float(rows["4-step distilled image, klein 4B (reduced)", "no control"]["ratio"]) < 1
    assert all(float(row["ratio"]) > 0 for row in rows.values())
    operations = json.loads(Path("lora/sd15.json").read_text())["values"]
    assert 0 < operations["our_tflop"] < operations["peer_tflop"]


def test_speed_trains_and_scores_each_peer(run_speed, trained, monkeypatch):
    def detect_toy_horizons(_, images):
        detections = [Detection(Anchor(0.3, 1, 0, 0), np.zeros(1))] * len(images)
        return detections, np.array([image.mean((0, 1)) / 255 for image in images])

    photo_rows = [{"reference_for": ["mixed"]}] * 2 + [
        {"reference_for": [], "category": name} for name in "ab"
    ]
    monkeypatch.setattr(experiment, "read_scores", lambda _: Scores(photo_rows, np.eye(4, 3) + 1))
    monkeypatch.setattr(experiment, "detect_horizons", detect_toy_horizons)
    for module, values in {
        experiment: {"PREPARATION_PHOTO_COUNT": 4},
        contestants: {"TUNING_IMAGE_COUNT": 2, "TEST_IMAGE_COUNT": 4, "TIMING_ROUND_COUNT": 1}
        | {"TIMING_STEP_COUNT": 2, "CALIBRATION_STEP_COUNT": 2},
        comparison: {"TIMING_ROUND_COUNT": 1, "TARGET_ERROR": 0.25},
        search: {"LEARNING_RATES": [0.01], "SAMPLING_STEP_COUNTS": [2], "INITIAL_STEP_COUNT": 2},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    directory = shutil.copytree(trained.out, Path("experiment").resolve())
    save_settings(replace(trained, out=str(directory)))
    files = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    arguments = f"--only quality --experiment {directory} --budgets 0.001 --tuning-budget 0.001"
    rows = run_speed(arguments)
    assert rows["generate at equal error and KID", "tuned ControlNet pipeline"]["target"] == "2"
    assert rows["generate at equal KID", "tuned stock pipeline"]["target"] == "1.5"
    assert all(float(row["ratio"]) > 0 for row in rows.values())
    table = pd.read_csv("quality.csv")
    assert set(table["contestant"]) == {"placed", "attention", "ControlNet", "T2I-Adapter", "stock"}
    assert table["error"].tolist() == pytest.approx([0.2] * len(table))  # the targets are 0.3 and 0.7
    assert files == {path: path.stat().st_mtime_ns for path in directory.rglob("*")}

    monkeypatch.delattr(experiment, "detect_horizons")
    assert run_speed(f"{arguments} --resume") == rows


@pytest.mark.parametrize("method", [pipelines.CONTROLNET, pipelines.STOCK])
def test_tuned_pipeline_halves_its_batch_when_guidance_ends(method, base_of):
    pipeline, batch_sizes = pipelines.load_tuned_pipeline(base_of(), method), []
    pipeline.unet.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    options = pipelines.PipelineOptions(steps=3, guidance=2, guided_fraction=1 / 3, conditioning_scale=2)
    pipelines.generate_images(pipeline, options, ["ocean", "desert"], [0, 1], torch.ones(2, 1, 32, 64))
    assert batch_sizes == [4, 2, 2]


def test_guided_control_leaves_the_negative_pass_uncontrolled(base_of):
    pipeline, calls = pipelines.load_tuned_pipeline(base_of(), pipelines.T2I_ADAPTER), []
    pipeline.unet.register_forward_hook(lambda _, args, output: calls.append(output[0]))
    options = pipelines.PipelineOptions(steps=1, guidance=2, guides_control=True)
    for value in (0.0, 1.0):
        pipelines.generate_images(pipeline, options, ["ocean"], [0], torch.full((1, 1, 32, 64), value))
    assert [torch.equal(*rows) for rows in zip(*calls, strict=True)] == [True, False]


def test_sky_mask_is_one_above_the_outline():
    masks = experiment.render_sky_masks(torch.tensor([[0.25, 0.625]]), 2, 4)
    assert masks[0, 0].T.tolist() == [[1, 0, 0, 0], [1, 1, 0.5, 0]]


@pytest.mark.parametrize(
    ("peer_reaches", "we_reach", "expected"),
    [(True, True, " 3.000x (target 2x)"), (False, True, ">= 3.000x (target 2x)"),
     (True, False, "<= 3.000x (target 2x) MISSED"), (False, False, "nanx (target 2x) MISSED")],
)  # fmt: skip
def test_time_of_a_run_that_misses_the_error_is_only_a_bound(peer_reaches, we_reach, expected):
    times = comparison.TrainingTime(30, peer_reaches), comparison.TrainingTime(10, we_reach)
    ratio, bound = comparison.divide_times(*times)
    assert format_ratio(Ratio("train", "peer", ratio, 2, bound)).endswith(expected)


def test_measurement_is_reused_only_when_resuming_with_equal_inputs(tmp_path):
    def get_value(value, inputs, should_resume):
        store = ResultStore(tmp_path, should_resume=should_resume)
        return store.get_or_measure("name", inputs, lambda: {"value": value})["value"]

    values = [
        get_value(1, "a", True),
        get_value(2, "a", True),
        get_value(3, "a", False),
        get_value(4, "b", True),
    ]
    assert values == [1, 1, 3, 4]


def test_exact_counts_its_orders(run_benchmark, adapter_of, monkeypatch):
    monkeypatch.setattr(exact, "PROMPTS", ["ocean"])
    monkeypatch.setattr(exact, "HORIZONS", [0.5])
    assert "Of 1 orders" in run_benchmark(exact, f"{adapter_of()} --repeats 1 --judge skyline")


def test_extraction_compares_both_detectors(run_benchmark, monkeypatch):
    monkeypatch.setattr(extraction, "SIZE", (256, 128))
    Image.fromarray(render_scene("desert", 3, (256, 128)).image).save("photo.jpg")
    assert "times as fast as paper" in run_benchmark(extraction, ". --rounds 1")


def test_family_costs_counts_each_transformer(run_benchmark, monkeypatch):
    for name, (class_name, options, pooled_width) in list(family_costs.TRANSFORMERS.items()):
        depths = {"n_layers": 1, "n_refiner_layers": 1} if name == "z-image" else {"num_layers": 1}
        depths |= {"num_single_layers": 1} if name.startswith("flux") else {}
        monkeypatch.setitem(family_costs.TRANSFORMERS, name, (class_name, options | depths, pooled_width))
    assert run_benchmark(family_costs).count("training step TFLOP") == len(family_costs.TRANSFORMERS)


def test_detectors_reports_agreement_with_a_mask(run_benchmark, monkeypatch):
    for directory in ("images", "sky", "annotations"):
        Path(directory).mkdir()
    scene, mask = render_scene("desert", 3, (256, 192)), Image.new("L", (256, 192))
    mask.paste(255, (0, 0, 256, round(scene.horizon_y * 192)))
    mask.save("sky/scene.png")
    Image.fromarray(scene.image).save("images/scene.png")
    Path("labels.csv").write_text("file,source,natural,sequence\nscene.png,rendered,1,\n")
    Path("annotations/stuff_val.json").write_text('{"categories": [], "annotations": [], "images": []}')
    monkeypatch.setattr("anchorcomp.training.detector.labelled.assign_split", lambda *_: "test")
    monkeypatch.setattr(detectors, "render_negative_sets", dict)
    assert detectors.CLEAR in run_benchmark(detectors, "--skylines . --coco . --detectors skyline")


def test_cluster_plans_and_shows_its_placeholders(tmp_path, monkeypatch, capsys):
    """Nothing is submitted: `all` only saves the settings."""

    def measure_command(command, *arguments):
        if command == "status" or "--dry-run" in arguments:
            run_anchorcomp(command, *arguments)
        elif command == "all":
            save_settings(load_settings(arguments))
        return 0, 0, 0

    monkeypatch.setattr(cluster, "measure_command", measure_command)
    cluster.run_scenario(tmp_path, 20, 10)
    assert "| 20 | 10 | status, images done |" in capsys.readouterr().out
