"""Regional compilation, with a backend that generates no code."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from anchorcomp.config.loader import load_settings
from anchorcomp.model import compilation
from anchorcomp.model.compilation import MIN_COMPILED_IMAGE_STEPS, compile_denoiser, share_compiled_kernels
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages.plan import plan_experiment
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.io import compute_digest
from tests.tensors import compute_relative_error


@pytest.fixture
def compile_counter(monkeypatch):
    torch.compiler.reset()
    compile_counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compile_counter, fullgraph=True))
    return compile_counter


def generate_latents(sampler, horizon):
    composition, settings = sampler.create_composition(horizon), replace(sampler.variant.sampler, steps=2)
    return sampler.generate_latents(["ocean"], [1], [composition], width=96, height=64, settings=settings)


@pytest.mark.parametrize(("kind", "family"), [("placed", "sd1"), ("residual", "flux2")])
def test_compiled_blocks_follow_each_request_without_recompiling(
    base_of, adapter_of, compile_counter, kind, family
):
    sampler = Sampler.load(str(base_of(family)), adapter_of(kind, family), precision="fp32")
    compile_denoiser(sampler.model.denoiser, "blocks", MIN_COMPILED_IMAGE_STEPS - 1)
    high, low = (generate_latents(sampler, horizon) for horizon in (0.3, 0.7))
    assert compile_counter.frame_count == 0 and compute_relative_error(high, low) > 1e-3
    compile_denoiser(sampler.model.denoiser, "blocks", MIN_COMPILED_IMAGE_STEPS)
    assert compute_relative_error(generate_latents(sampler, 0.3), high) < 1e-4
    frame_count = compile_counter.frame_count
    assert compute_relative_error(generate_latents(sampler, 0.7), low) < 1e-4
    assert compile_counter.frame_count == frame_count > 0


def test_the_next_task_loads_the_kernels_of_an_interrupted_one(tmp_path, monkeypatch):
    settings, loaded = load_settings(["compile=blocks", f"out={tmp_path}"]), []
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (b"kernels", None))
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", loaded.append)
    with pytest.raises(KeyboardInterrupt), share_compiled_kernels(settings, "generate", "placed"):
        raise KeyboardInterrupt
    with share_compiled_kernels(settings, "generate", "placed"):
        assert loaded == [b"kernels"]
    monkeypatch.setattr(compilation, "describe_hardware", lambda: "another GPU")
    with share_compiled_kernels(settings, "generate", "placed"):
        assert len(loaded) == 1


def test_speed_settings_change_no_digest(tiny, tmp_path):
    default, changed = (
        load_settings([*tiny, f"out={tmp_path}", *arguments])
        for arguments in ([], ["compile=cuda_graphs", "vae_precision=auto", "train.workers=2"])
    )
    assert default != changed and compute_digest(default) == compute_digest(changed)
    assert [step.digest for step in plan_experiment(default, "all")] == [
        step.digest for step in plan_experiment(changed, "all")
    ]


def test_compiling_an_offloaded_denoiser_is_refused(tmp_path):
    with pytest.raises(UserError, match="compile=blocks needs the denoiser on the device"):
        load_settings(["compile=blocks", "offload=sequential", f"out={tmp_path}"])
