import json
import re
import shutil
from fnmatch import fnmatch

import diffusers
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from anchorcomp.composition.types import Composition
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.model.base import Base
from anchorcomp.model.checkpoint import Checkpoint, check_base, compute_base_digest, fetch_base
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.utils.errors import UserError
from tests.tensors import compute_relative_error, create_generator


@pytest.fixture
def copy_base(base_of, tmp_path):
    return lambda family="sd1": shutil.copytree(base_of(family), tmp_path / family)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def serve_repository(monkeypatch, tmp_path):
    """Mock a hub that serves the files of a directory that match `allow_patterns`. Return the snapshot."""

    def serve_directory(repository):
        def download(name, allow_patterns, local_files_only):
            for path in (
                [] if local_files_only else filter(lambda path: path.is_file(), repository.rglob("*"))
            ):
                relative = path.relative_to(repository)
                if any(fnmatch(relative.as_posix(), pattern) for pattern in allow_patterns):
                    (snapshot / relative).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, snapshot / relative)
            return snapshot

        snapshot = tmp_path / "snapshot"
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return snapshot

    return serve_directory


def test_a_hub_name_loads_from_the_cache_without_a_connection(base_of, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--example--base", "0" * 40
    shutil.copytree(base_of(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetch_base("example/base") == repository / "snapshots" / commit
    with pytest.raises(UserError, match="anchorcomp prefetch"):
        check_base("example/other")


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("max_shard_size", ["1GB", "40KB"])
def test_sharded_and_variant_weights_download_and_load(
    pipe_of, tmp_path, serve_repository, variant, max_shard_size
):
    pipe = pipe_of()
    pipe.save_pretrained(tmp_path / "repository", variant=variant, max_shard_size=max_shard_size)
    pipe.save_pretrained(tmp_path / "repository", variant="non_ema")
    snapshot = serve_repository(tmp_path / "repository")
    assert fetch_base("example/base") == snapshot
    assert not list(snapshot.rglob("*non_ema*"))
    base = Base("example/base", torch.device("cpu"))
    assert torch.equal(base.load_denoiser().conv_out.weight, pipe.unet.conv_out.weight)
    assert torch.equal(base.encode_prompt(["ocean"]).tokens, pipe.encode_prompt("ocean", "cpu", 1, False)[0])
    min(snapshot.glob("unet/*.safetensors")).unlink()
    with pytest.raises(UserError, match="no safetensors weights in unet/, or lacks a shard"):
        check_base("example/base")


def test_an_unsupported_family_is_refused_by_name_before_its_weights_download(copy_base, serve_repository):
    repository = copy_base()
    update_json(repository / "model_index.json", _class_name="SanaPipeline")
    snapshot = serve_repository(repository)
    with pytest.raises(UserError, match=r"is a SanaPipeline, which is not supported.*FLUX\.2 klein"):
        fetch_base("example/base")
    assert not list(snapshot.rglob("*.safetensors"))


def test_a_gated_repository_gets_a_message_about_access(monkeypatch):
    def refuse_download(*args, **kwargs):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse_download)
    with pytest.raises(UserError, match=r"base=example/gated is gated\. Request access .* HF_TOKEN"):
        fetch_base("example/gated")


def test_a_missing_or_incomplete_directory_is_named(copy_base, tmp_path):
    with pytest.raises(UserError, match="absent is not a directory"):
        fetch_base(str(tmp_path / "absent"))
    with pytest.raises(UserError, match=r"no model_index\.json"):
        fetch_base(str(tmp_path))


def test_a_directorys_digest_follows_its_weights_and_not_its_path(copy_base, base_of):
    directory, expected = copy_base(), compute_base_digest(str(base_of()))
    (directory / "unet/.DS_Store").write_text("ignored")
    assert compute_base_digest(str(directory)) == expected
    path = directory / "unet/diffusion_pytorch_model.safetensors"
    path.write_bytes(path.read_bytes()[:-100_000] + bytes(100_000))
    assert compute_base_digest(str(directory)) != expected


@pytest.mark.parametrize("name", ["EDMDPMSolverMultistep", "EDMEuler", "FlowMatchEulerDiscrete"])
def test_a_unet_without_discrete_betas_is_refused(copy_base, name):
    directory = copy_base("sdxl")
    getattr(diffusers, f"{name}Scheduler")().save_pretrained(directory / "scheduler")
    with pytest.raises(UserError, match=f"EDM or flow schedule .{name}Scheduler"):
        check_base(str(directory))


@pytest.mark.parametrize(
    ("family", "path", "change", "message"),
    [
        ("sd1", "scheduler/scheduler_config.json", {"prediction_type": "sample"}, "prediction_type=sample"),
        ("sd1", "unet/config.json", {"in_channels": 9}, "further inputs"),
        ("sdxl", "unet/config.json", {"time_cond_proj_dim": 256}, "further inputs"),
        ("flux1", "scheduler/scheduler_config.json", {"invert_sigmas": True}, "not inverted"),
    ],
)
def test_a_base_that_would_be_misread_is_refused(copy_base, family, path, change, message):
    directory = copy_base(family)
    update_json(directory / path, **change)
    with pytest.raises(UserError, match=message):
        check_base(str(directory))


def test_saved_scheduler_options_do_not_override_the_sampler(copy_base):
    directory, settings = copy_base(), SamplerSettings(solver="sde-dpm++", spacing="trailing", steps=12)
    config = diffusers.DDIMScheduler.load_config(directory / "scheduler")
    options = {"use_karras_sigmas": True, "solver_order": 3, "thresholding": True}
    diffusers.DPMSolverMultistepScheduler.from_config(config, **options).save_pretrained(
        directory / "scheduler"
    )
    scheduler = Checkpoint.find(str(directory)).family.create_scheduler(settings, (4, 4))
    assert scheduler.timesteps[[0, 1, -1]].tolist() == [999, 916, 82]
    assert (scheduler.config.solver_order, scheduler.config.thresholding) == (2, False)


def test_a_transformer_keeps_only_its_saved_timestep_shift(copy_base):
    directory = copy_base("z-image")
    update_json(
        directory / "scheduler/scheduler_config.json", use_karras_sigmas=True, stochastic_sampling=True
    )
    scheduler = Checkpoint.find(str(directory)).family.create_scheduler(SamplerSettings(steps=2), (4, 4))
    assert scheduler.timesteps.tolist() == [1000, 750]
    assert not scheduler.config.stochastic_sampling


@pytest.mark.parametrize("negative_prompt", ["", "painting"])
def test_sdxl_with_latent_statistics_matches_the_stock_pipeline(copy_base, negative_prompt):
    directory = copy_base("sdxl")
    update_json(directory / "vae/config.json", latents_mean=[1, -2, 3, 0], latents_std=[2, 1, 0.5, 3])
    sampler = Sampler.load(Base(str(directory), torch.device("cpu")))
    settings = SamplerSettings(steps=2, text_guidance=5, negative_prompt=negative_prompt)
    latents = sampler.generate_latents(
        ["desert"], [4], [Composition()], width=72, height=40, settings=settings
    )
    pipe = diffusers.DiffusionPipeline.from_pretrained(directory)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    options = {
        "negative_prompt": negative_prompt or None,
        "generator": create_generator(),
        "output_type": "pt",
    }
    expected = pipe("desert", width=72, height=40, num_inference_steps=2, **options).images * 2 - 1
    actual = sampler.base.family.decode_latents(sampler.base.vae, latents).clamp(-1, 1)
    assert compute_relative_error(actual, expected) < 1e-4


def test_a_vae_saved_in_half_precision_runs_in_float32(copy_base):
    directory, latents = copy_base("sdxl"), torch.randn(1, 4, 4, 4)
    vae = diffusers.AutoencoderKL.from_pretrained(directory / "vae").half()
    vae.decoder.conv_in.weight.detach().mul_(3e4)  # as in SDXL's, the activations overflow float16
    vae.save_pretrained(directory / "vae")
    assert not vae.decode(latents.half() / vae.config.scaling_factor).sample.isfinite().all()
    assert Base(str(directory), torch.device("cpu")).decode_latents(latents).std() > 0


def test_the_small_base_decodes_nearly_the_same_in_tiles(small_base, monkeypatch):
    base, latents = (
        Base(str(small_base), torch.device("cpu")),
        torch.randn(1, 8, 8, 80, generator=create_generator()),
    )
    expected, call_count = base.decode_latents(latents).astype(int), []
    base.vae.decoder.register_forward_hook(lambda *_: call_count.append(1))
    monkeypatch.setattr("anchorcomp.model.base.MAX_UNTILED_PIXELS", 1)
    assert abs(base.decode_latents(latents) - expected).mean() < 0.5
    assert len(call_count) > 1


def test_a_size_that_is_not_whole_tokens_is_refused(base_of):
    with pytest.raises(UserError, match="72x40, and this base needs multiples of 16"):
        Base(str(base_of("flux1"))).compute_grid(72, 40)


@pytest.mark.parametrize("family", ["z-image", "qwen-image"])
def test_a_single_file_replaces_the_transformer_of_the_pipeline_beside_it(copy_base, family):
    directory = copy_base(family)
    original_path = directory / "transformer/diffusion_pytorch_model.safetensors"
    expected = {name: tensor + 1 for name, tensor in load_file(original_path).items()}
    original_names = {"all_final_layer.2-1.": "final_layer.", "all_x_embedder.2-1.": "x_embedder."}
    pattern = re.compile("|".join(original_names))
    path = directory / "tuned.safetensors"
    save_file(
        {pattern.sub(lambda match: original_names[match[0]], name): expected[name] for name in expected}, path
    )
    original_path.unlink()
    base = Base(str(path), torch.device("cpu"))
    torch.testing.assert_close(base.load_denoiser().state_dict(), expected)
    assert base.encode_prompt(["ocean"]).tokens.any()


SD1_SHAPES = {
    "model.diffusion_model.input_blocks.0.0.weight": (320, 4, 3, 3),
    "model.diffusion_model.input_blocks.2.1.transformer_blocks.0.attn2.to_k.weight": (320, 768),
}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (SD1_SHAPES, "stable-diffusion-v1-5 is not downloaded"),
        ({"single_stream_modulation.lin.weight": (3, 4096)}, "klein-base-9B is not downloaded"),
        (SD1_SHAPES | {"v_pred": ()}, "not a plain text-to-image checkpoint"),
        ({"weight": (2,)}, "not a plain text-to-image checkpoint"),
    ],
)
def test_a_single_file_is_identified_by_its_tensors(tmp_path, monkeypatch, shapes, message):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    save_file({name: torch.zeros(shape) for name, shape in shapes.items()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        check_base(str(tmp_path / "model.safetensors"))
