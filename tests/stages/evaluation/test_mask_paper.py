"""The mask paper's tables, with small random ControlNet and GLIGEN pipelines as baselines."""

import shutil

import diffusers
import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import torch
from transformers import CLIPTextModelWithProjection

from anchorcomp.composition.types import Layout
from anchorcomp.config.loader import load_settings
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.data.images import read_image
from anchorcomp.data.synthetic.scenes import SCENE_CLASSES
from anchorcomp.evaluation import scoring
from anchorcomp.evaluation.baseline_pipelines import load_baseline
from anchorcomp.evaluation.baselines import BaselineModel
from anchorcomp.evaluation.metrics.pretrained import compute_frechet_distance
from anchorcomp.evaluation.weights import fetch_weights
from anchorcomp.sampling.metadata import read_metadata
from anchorcomp.stages import plan
from anchorcomp.training.small_base import components
from anchorcomp.utils.errors import UserError

PALETTE = {name: f"#{30 * number:02x}8040" for number, name in enumerate(SCENE_CLASSES)}
ARGUMENTS = """
    preset=mask-paper scenes.count=64 scenes.width=64 scenes.height=32 variant=baseline,paper,single-branch
    train.width=64 train.height=32 train.steps=1 train.warmup=0 train.batch=2 train.tracker=none
    generate.width=64 generate.height=32 generate.seeds=3 generate.validation_seeds=1
    variants.baseline.sampler.steps=2 variants.paper.sampler.steps=2
    evaluate.judge=skyline evaluate.segmenter_steps=1 evaluate.noise_pictures=2
"""


def create_unet(**options):
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        sample_size=8,
        **{"cross_attention_dim": components.TEXT_WIDTH, **options},
    )


@torch.no_grad()
def randomize_gates(model):
    """Randomise the zero-initialised gates, which would make the output independent of the layout."""
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(std=0.5)
    return model


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("weights")
    tokenizer = components.create_tokenizer(SCENE_CLASSES)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=(4,) * 4, norm_num_groups=2, **blocks)
    first, last = (
        (vae, components.create_text_encoder(len(tokenizer)), tokenizer),
        (components.create_scheduler(), None, None),
    )
    diffusers.StableDiffusionPipeline(*first, create_unet(), *last, None, False).save_pretrained(
        root / "base"
    )
    gated = randomize_gates(create_unet(attention_type="gated"))
    diffusers.StableDiffusionGLIGENPipeline(*first, gated, *last, False).save_pretrained(root / "gligen")
    text = first[1].config
    xl = create_unet(
        cross_attention_dim=2 * components.TEXT_WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=text.projection_dim + 6 * 2,
    )
    encoders = (first[1], CLIPTextModelWithProjection(text), tokenizer, tokenizer)
    diffusers.StableDiffusionXLPipeline(vae, *encoders, xl, last[0]).save_pretrained(root / "xl")
    for name, denoiser in {"controlnet": create_unet(), "controlnet-xl": xl}.items():
        network = diffusers.ControlNetModel.from_unet(denoiser, conditioning_embedding_out_channels=(4,) * 4)
        for layer in network.controlnet_cond_embedding.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
        randomize_gates(network).save_pretrained(root / name)
    (root / "palette.yaml").write_text("".join(f'{name}: "{code}"\n' for name, code in PALETTE.items()))
    return root


def list_arguments(weights, out):
    names = {"base": "base", "generate.controlnet_palette": "palette.yaml"}
    names |= {f"generate.{name}": name for name in ("controlnet", "gligen")}
    return [*ARGUMENTS.split(), f"out={out}", *(f"{key}={weights / name}" for key, name in names.items())]


def compute_mean_colours(images):
    """Return fake Inception features."""
    return np.stack(images).mean(axis=(1, 2), dtype=np.float32)


@pytest.fixture(scope="module")
def finished(weights, run_stages, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("anchorcomp.evaluation.weights.find_spec", lambda _: True)
        patch.setitem(scoring.LOADERS, "fid", lambda _: compute_mean_colours)
        patch.setitem(scoring.LOADERS, "clip_score", lambda _: lambda rgb, _: float(rgb.mean() / 255))
        fake_weights = [f"evaluate.{key}={__file__}" for key in ("fid_weights", "clip_weights", "clip_model")]
        return run_stages("report", *list_arguments(weights, tmp_path_factory.mktemp("out")), *fake_weights)


def read_table(settings, name):
    return pd.read_csv(
        settings.output_directory / f"report/tables/{name}.csv", index_col=0, keep_default_na=False
    )


def test_baselines_get_equal_samples_and_other_backbones_are_marked(finished, weights):
    rows = pd.read_csv(finished.output_directory / "report/results.csv").set_index("variant")
    for name in ("controlnet", "gligen"):
        requested = ["photo", "prompt", "seed"]
        assert (
            rows.loc[name, requested].to_numpy().tolist() == rows.loc["paper", requested].to_numpy().tolist()
        )
        path = finished.output_directory / rows.loc[name, "file"].iloc[0]
        source = read_metadata(path)[name]
        assert source.startswith("../") and (path.parent / source).resolve() == weights / name
    backbones = read_table(finished, "mask-paper")["Backbone"]
    assert backbones["mixed-controlnet"] == "the base"
    assert backbones["mixed-gligen"] == "differs: gligen"


def test_fid_compares_a_models_images_with_held_out_photos(finished):
    rows, scores = (
        pd.read_csv(finished.output_directory / "report/results.csv"),
        read_table(finished, "mask-paper"),
    )
    held_out = pd.read_csv(finished.output_directory / "annotations/photos.csv").query("split == 'val'")
    photos = compute_mean_colours([read_image(finished.photo_directory / file) for file in held_out["file"]])
    for variant, model_rows in rows.groupby("variant"):
        images = compute_mean_colours(
            [read_image(finished.output_directory / file) for file in model_rows["file"]]
        )
        row = scores.loc[f"mixed-{variant}"]
        assert float(row["FID"]) == pytest.approx(compute_frechet_distance(images, photos), rel=1e-4)
        assert float(row["CLIP similarity"]) == pytest.approx(images.mean() / 255, abs=1e-4)
    difference = float(scores.loc["mixed-single-branch", "FID"]) - float(scores.loc["mixed-paper", "FID"])
    ablation = read_table(finished, "mask-ablations").loc["mixed-single-branch"]
    assert float(ablation["FID"]) == pytest.approx(difference, abs=1e-5)


def test_missing_weights_give_a_reason_and_published_values_are_marked(
    finished, weights, run_stages, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    out = shutil.copytree(finished.output_directory, tmp_path / "out")
    scores = read_table(run_stages("report", *list_arguments(weights, out), "generate.gligen="), "mask-paper")
    assert scores.loc["mixed-paper", ["FID", "CLIP similarity"]].tolist() == ["n/a", "n/a"]
    assert "anchorcomp prefetch" in scores.loc["mixed-paper", "Notes"]
    assert 0 <= float(scores.loc["mixed-paper", "IoU"]) < 1
    assert "generate.gligen=" in scores.loc["gligen", "Notes"]
    assert scores.loc["paper (the paper's claim)", "FID"] == "11.8"
    assert "contradict each other" in (out / "report/tables/mask-paper.tex").read_text()


@pytest.mark.parametrize(("name", "xl"), [("controlnet", False), ("controlnet", True), ("gligen", False)])
def test_baseline_image_depends_on_its_layout_and_seed(weights, name, xl):
    baseline = BaselineModel(name, str(weights / (name + "-xl" * xl)), str(weights / "xl") * xl)
    sampler = load_baseline(baseline, str(weights / "base"), list(SCENE_CLASSES), PALETTE)
    regions = np.array([[1, 1, 1, 1], [0, 2, 2, 0]], np.uint8)
    one, other = (
        sampler.create_composition(layout=Layout(array, ("sky", "house")))
        for array in (regions, regions[::-1])
    )
    options = {"width": 64, "height": 32, "settings": SamplerSettings(steps=2)}
    first, again, moved = sampler.generate_images(["sky"] * 3, [1] * 3, [one, one, other], **options)
    assert (first == again).all() and (first != moved).any()
    control = sampler._encode_layout(one.layout)
    if name == "gligen":
        boxes = [[0, 0, 1, 0.5], [0.25, 0.5, 0.75, 1]]
        assert (control["gligen_phrases"], control["gligen_boxes"]) == (["sky", "house"], boxes)
    else:
        assert np.array(control["image"])[:, :2].tolist() == [[[0, 128, 64]] * 2, [[0, 0, 0], [150, 128, 64]]]


def test_empty_negative_prompt_gives_zero_embeddings_for_sdxl(weights):
    sampler = load_baseline(
        BaselineModel("controlnet", str(weights / "controlnet-xl"), ""), str(weights / "xl"), [], {}
    )
    embeddings = []
    sampler._pipeline.unet.register_forward_pre_hook(
        lambda _, args, kwargs: embeddings.append(kwargs["encoder_hidden_states"]), with_kwargs=True
    )
    requested = sampler.create_composition(layout=Layout(np.zeros((1, 1), np.uint8), ()))
    sampler.generate_images(["sky"], [1], [requested], width=64, height=32, settings=SamplerSettings(steps=1))
    assert [bool(text.any()) for text in embeddings[0]] == [False, True]


def test_load_baseline_rejects_an_incomplete_palette(weights):
    baseline = BaselineModel("controlnet", str(weights / "controlnet"), "")
    with pytest.raises(UserError, match="no colour for 1 of the 2 classes: cloud"):
        load_baseline(baseline, str(weights / "base"), ["sky", "cloud"], PALETTE)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("generate.controlnet={}/controlnet-xl", "incompatible with .*base: .*controlnet_base="),
        ("generate.controlnet_base={}/xl", "incompatible with .*xl: .*controlnet_base="),
        ("base=small", "incompatible with base=small"),
        ("generate.gligen={}/base", "not a GLIGEN pipeline"),
    ],
)
def test_incompatible_weights_are_rejected_by_planning_and_prefetch(weights, tmp_path, argument, message):
    settings = load_settings(
        [*list_arguments(weights, tmp_path), "evaluate.mask_paper=false", argument.format(weights)]
    )
    for check in (plan.plan_experiment, fetch_weights):
        with pytest.raises(UserError, match=message):
            check(settings)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("generate.controlnet={}", "has no diffusion_pytorch_model.safetensors"),
        ("generate.gligen=./absent/directory", "not a directory or a hub name"),
        ("generate.controlnet_palette=", "needs the colours"),
        ("generate.controlnet_palette={}/palette.yaml", "sky has no colour in quotes"),
        ("generate.controlnet_palette={}/short.yaml", "no colour for 6 of the 7 classes"),
    ],
)
def test_invalid_baseline_settings_are_rejected_by_planning(weights, tmp_path, argument, message):
    for file in ("config.json", "diffusion_pytorch_model.bin"):
        (tmp_path / file).touch()
    (tmp_path / "palette.yaml").write_text("sky: #06e6e6")
    (tmp_path / "short.yaml").write_text('sky: "#06e6e6"')
    with pytest.raises(UserError, match=message):
        plan.plan_experiment(
            load_settings([*list_arguments(weights, tmp_path / "out"), argument.format(tmp_path)])
        )
