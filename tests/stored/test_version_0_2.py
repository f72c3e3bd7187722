"""Compatibility with version-0.2.0/, whose files were written by release 0.2.0 (commit 14e9fd2).

Never regenerate those files with a later release. latents.json lists the inputs of each reference case, with
directories relative to version-0.2.0/. latents.safetensors holds each case's output under the case's name,
and the input images and region maps under the keys that the cases give. detections.json holds what
the detector of 0.2.0 found in each input image, so that the refiner is compared on equal inputs.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

import anchorcomp
from anchorcomp.cli.main import main
from anchorcomp.compose.artist import Artist
from anchorcomp.compose.orders import Order
from anchorcomp.composition.types import Anchor, Box, Detection, Layout
from anchorcomp.config.loader import load_settings
from anchorcomp.model.base import Base
from anchorcomp.refine.upscaler import Upscaler
from anchorcomp.sampling.metadata import read_metadata
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages import plan
from anchorcomp.study.merge import merge_responses

FIXTURE_DIRECTORY = Path(__file__).with_name("version-0.2.0")
CASES = json.loads((FIXTURE_DIRECTORY / "latents.json").read_bytes())["cases"]
RELATIVE_TOLERANCE = 1e-4
IMAGE_PATHS = [f"images/{name}.png" for name in ("horizon", "exact", "subject", "layout", "like", "upscale")]


@pytest.fixture(scope="module", autouse=True)
def force_cpu():
    """The references are float32 CPU results, and CUDA would select a lower precision."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(scope="module")
def arrays():
    return load_file(FIXTURE_DIRECTORY / "latents.safetensors")


@pytest.fixture
def fixture_copy(tmp_path):
    """A copy with new modification times, as after a git checkout."""
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures", copy_function=shutil.copyfile)


def parse_composition(composition, arrays):
    parsed = dict(composition)
    if "subject" in parsed:
        parsed["subject"] = Box(**parsed["subject"])
    if "layout" in parsed:
        parsed["layout"] = Layout(arrays[parsed["layout"]["regions"]], tuple(parsed["layout"]["classes"]))
    return parsed


def run_sampler(case, arrays):
    sampler = Sampler.load(str(FIXTURE_DIRECTORY / case["base"]), FIXTURE_DIRECTORY / case["adapter"])
    parsed = [parse_composition(composition, arrays) for composition in case["compositions"]]
    compositions = [
        sampler.create_composition(*map(entry.get, ("horizon", "subject", "layout"))) for entry in parsed
    ]
    return sampler.generate_latents(case["prompts"], case["seeds"], compositions, **case["size"]).numpy()


def run_pipeline(case, arrays):
    pipeline = getattr(diffusers, case["pipeline_class"]).from_pretrained(FIXTURE_DIRECTORY / case["base"])
    pipeline.set_progress_bar_config(disable=True)
    if "scheduler_class" in case:
        scheduler_class = getattr(diffusers, case["scheduler_class"])
        pipeline.scheduler = scheduler_class.from_config(pipeline.scheduler.config)
    anchorcomp.attach(pipeline, FIXTURE_DIRECTORY / case["adapter"], **case["attach_keywords"])
    keywords = case["keywords"] | (case["size"] or {}) | parse_composition(case["compositions"][0], arrays)
    if "input_image" in case:
        keywords["image"] = Image.fromarray(arrays[case["input_image"]])
    generators = [torch.Generator().manual_seed(seed) for seed in case["seeds"]]
    return pipeline(case["prompts"], generator=generators, output_type="latent", **keywords).images.numpy()


def run_artist(case, arrays):
    artist = Artist(FIXTURE_DIRECTORY / case["adapter"], str(FIXTURE_DIRECTORY / case["base"]))
    keywords = case["keywords"] | case["size"] | parse_composition(case["compositions"][0], arrays)
    (result,) = artist.draw(Order(prompt=case["prompts"][0], seed=case["seeds"][0], **keywords))
    return result.picture


def run_upscaler(case, arrays):
    upscaler = Upscaler.load(Base(str(FIXTURE_DIRECTORY / case["base"])), FIXTURE_DIRECTORY / case["adapter"])
    keywords = case["keywords"] | case["compositions"][0]
    stored = json.loads((FIXTURE_DIRECTORY / "detections.json").read_bytes())[case["input_image"]]
    detection = Detection(Anchor(**stored["anchor"]), np.array(stored["skyline"], np.float32))
    with mock.patch("anchorcomp.refine.tiles.load_detector", return_value=lambda _: detection):
        return upscaler.upscale(arrays[case["input_image"]], case["prompts"][0], case["seeds"][0], **keywords)


RUNNERS = {"sampler": run_sampler, "pipeline": run_pipeline, "artist": run_artist, "upscaler": run_upscaler}


def assert_images_match(actual, expected):
    """Rounding differences between CPUs change few uint8 values, each by 1."""
    assert actual.shape == expected.shape
    difference = np.abs(actual.astype(int) - expected)
    assert difference.max() <= 1
    assert difference.mean() < 0.02


def read_pixels(path):
    with Image.open(path) as image:
        return np.array(image)


@pytest.mark.parametrize("name", ["experiment", "subject", "layout"])
def test_every_task_of_a_stored_experiment_is_done(fixture_copy, name):
    arguments = [f"out={fixture_copy / name}"]
    if name != "experiment":  # settings.json holds the absolute path that the shared base had at generation
        arguments.append(f"base={fixture_copy / 'experiment/base'}")
    settings = load_settings(arguments)
    tasks = [task for step in plan.plan_experiment(settings) for task in step.tasks]
    assert [task.stage for task in tasks if not task.is_done(settings.output_directory)] == [
        "report"
    ]  # new content
    assert len(tasks) == len(list((FIXTURE_DIRECTORY / name).glob("stamps/*/*.json")))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_output_matches_the_reference(arrays, case):
    actual, expected = RUNNERS[case["method"]](case, arrays), arrays[case["name"]]
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == np.uint8:
        assert_images_match(actual, expected)
    else:
        assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < RELATIVE_TOLERANCE


@pytest.mark.parametrize("image_path", IMAGE_PATHS)
def test_png_record_reproduces_the_image(tmp_path, monkeypatch, image_path):
    monkeypatch.chdir(tmp_path)
    original_path, output_path = FIXTURE_DIRECTORY / image_path, tmp_path / "replayed.png"
    with pytest.raises(SystemExit) as exit_info:
        main(["draw", "--again", str(original_path), "--out", str(output_path)])
    assert exit_info.value.code == 0
    assert_images_match(read_pixels(output_path), read_pixels(original_path))
    assert read_metadata(output_path)["seed"] == read_metadata(original_path)["seed"]


def test_study_answers_merge_again(fixture_copy):
    experiment_directory, answers_path = fixture_copy / "experiment", fixture_copy / "answers.json"
    (merged_path,) = experiment_directory.glob("study/private/*/answers/*.json")
    assert [result.status for result in merge_responses(experiment_directory, [answers_path])] == ["repeated"]
    merged_path.unlink()
    assert [result.status for result in merge_responses(experiment_directory, [answers_path])] == ["complete"]
    assert merged_path.read_bytes() == answers_path.read_bytes()
