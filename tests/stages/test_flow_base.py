"""The whole chain on the small flow-matching base."""

import pandas as pd
import pytest
from diffusers import DiffusionPipeline, ZImagePipeline

import anchorcomp
from anchorcomp.config.loader import load_settings
from anchorcomp.stages.train import check_base_compatibility
from anchorcomp.utils.errors import UserError


@pytest.fixture
def arguments(tiny, tmp_path):
    flow = "preset=mini-flow small_base.learning_rate=0.005 evaluate.judge=skyline generate.prompts=scenes"
    return [*tiny, *flow.split(), f"out={tmp_path}"]


@pytest.mark.parametrize("condition", ["horizon", "layout"])
def test_every_stage_runs_and_the_base_is_a_stock_pipeline(run_stages, arguments, condition):
    settings = run_stages("all", *arguments, f"condition={condition}", "evaluate.segmenter_steps=2")
    assert set(pd.read_csv(settings.output_directory / "report/results.csv")["variant"]) == {"placed"}
    pipe = DiffusionPipeline.from_pretrained(settings.base_source)
    assert type(pipe) is ZImagePipeline
    anchorcomp.attach(pipe, settings.get_adapter_directory(settings.models[0]), recommended=True)
    request = {"horizon": 0.3} if condition == "horizon" else {"layout": [("sky", "upper-left")]}
    assert pipe("desert", **request).images[0].size == (64, 32)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("variant=paper", "variants.paper has adapter.branch=decoupled"),
        ("variants.placed.sampler.solver=ddim", "solver=ddim needs a UNet"),
        ("refine.steps=5", "refine.steps=5 needs a UNet"),
    ],
)
def test_what_needs_a_unet_is_refused_before_submission(arguments, argument, message):
    with pytest.raises(UserError, match=message):
        check_base_compatibility(load_settings([*arguments, argument]))
