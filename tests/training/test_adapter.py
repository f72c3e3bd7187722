import csv
import json
import os
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from anchorcomp.conditions import get_condition
from anchorcomp.config.training import TrainSettings
from anchorcomp.config.variants import AdapterSettings
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.serialization import read_adapter
from anchorcomp.training.adapter import create_optimization_config
from anchorcomp.training.validation import Validator
from anchorcomp.utils.errors import Interrupted, UserError
from anchorcomp.utils.progress import Progress

requires_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="only CPU results are bit-reproducible")


class SignallingProgress(Progress):
    """Sends `signal_number` to this process so that it stops after `step` of `unit`."""

    def __init__(self, unit, step, signal_number=signal.SIGTERM):
        super().__init__("test")
        self.trigger, self.signal_number = (unit, step), signal_number

    def __call__(self, unit, done, total, **values):
        if (unit, done + 1) == self.trigger:
            os.kill(os.getpid(), self.signal_number)


@pytest.fixture
def arguments(trained, tiny, tmp_path):
    """The settings of a copy of the tiny experiment that has its base and cache, and no adapter."""
    shutil.copytree(
        trained.output_directory, tmp_path / "out", ignore=shutil.ignore_patterns("adapters", "mixed-*")
    )
    return [*tiny, f"out={tmp_path / 'out'}"]


def read_weights(settings, variant="placed"):
    return read_adapter(settings.output_directory / "adapters" / f"mixed-{variant}")[1]


def read_validation_rows(settings):
    with (settings.get_adapter_directory(settings.models[0]) / "validation.csv").open() as file:
        return list(csv.DictReader(file))


def assert_first_validation_image_is_reproduced(settings, width, height):
    directory = settings.get_adapter_directory(settings.models[0])
    config, _ = read_adapter(directory)
    row = next(row for row in read_validation_rows(settings) if int(row["step"]) == config.step)
    sampler = Sampler.load(settings.base_source, directory)
    composition = sampler.create_composition(float(row["target_y"]))
    (image,) = sampler.generate_images(
        [row["prompt"]], [int(row["seed"])], [composition], width=width, height=height
    )
    expected = np.asarray(Image.open(settings.output_directory / row["file"]))
    assert np.abs(image.astype(int) - expected).mean() < 1 < expected.std()


def test_category_step_count_matches_the_paper():
    train = TrainSettings(scale_steps=True)
    assert create_optimization_config(train, "desert", 1534 / 4713).steps == 1301
    assert create_optimization_config(train, "mixed", 1).steps == 10_000


def test_training_updates_every_tensor_except_the_priors(trained, arguments, run_stages, capsys):
    settings = run_stages("train", *arguments, "variant=placed,paper", "train.learning_rate=0")
    for variant in ("placed", "paper"):
        initial, final = read_weights(settings, variant), read_weights(trained, variant)
        assert [
            name for name in final if torch.equal(final[name], initial[name]) != ("_prior." in name)
        ] == []
    photo_count = read_adapter(settings.output_directory / "adapters/mixed-placed")[0].photos
    assert re.search(rf"Training on {photo_count} of \d+ photos.*min_confidence=0", capsys.readouterr().err)


def test_exported_adapter_reproduces_the_selected_steps_validation_image(trained):
    assert_first_validation_image_is_reproduced(trained, 64, 32)


@pytest.mark.parametrize("family", ["flux2", "z-image"])
def test_adapter_trains_on_a_flow_matching_base(family, base_of, tiny, run_stages, tmp_path):
    overrides = """
        scenes.count=4 train.steps=2 train.warmup=1 train.batch=2 train.gradient_checkpointing=true
        variants.placed.adapter.branch=residual variants.placed.adapter.lora_rank=0
        variants.placed.sampler.solver=native
    """
    settings = run_stages("train", *tiny, *overrides.split(), f"base={base_of(family)}", f"out={tmp_path}")
    outputs = [tensor for name, tensor in read_weights(settings).items() if name.endswith("residual.up")]
    assert outputs and all(tensor.any() for tensor in outputs)
    assert_first_validation_image_is_reproduced(settings, 64, 32)


def test_best_step_is_exported_instead_of_the_last(arguments, run_stages, monkeypatch):
    monkeypatch.setattr(Validator, "_compute_error", lambda _, step: step)
    settings = run_stages("train", *arguments)
    assert read_adapter(settings.get_adapter_directory(settings.models[0]))[0].step == 3
    assert {row["step"] for row in read_validation_rows(settings)} == {"3", "6"}


@pytest.mark.parametrize("file_name", ["readings.json", "weights.safetensors"])
def test_damaged_validation_file_is_named(arguments, run_stages, monkeypatch, tmp_path, file_name):
    monkeypatch.setattr(Validator, "_compute_error", lambda _, step: step)
    with pytest.raises(Interrupted):
        run_stages("train", *arguments, progress=SignallingProgress("steps", 5))
    (path,) = tmp_path.glob(f"out/training/mixed-*/validation/0000003/{file_name}")
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(UserError, match=f"0000003/{file_name}"):
        run_stages("train", *arguments)


def downgrade_checkpoint(directory):
    """Rewrite the checkpoint in `directory` with release 0.2.0's metadata and tensor names."""
    weights = {}
    for name, tensor in load_file(directory / "weights.safetensors").items():
        name = name.replace("model.layers.", "model.unet.").replace("model.encoder.", "model.condition.")
        name = re.sub(r"(lora_[AB])", r"\1.default", name.replace(".attention.", ".processor."))
        weights[name] = tensor.clone()
    save_file(weights, directory / "weights.safetensors")
    metadata = json.loads((directory / "checkpoint.json").read_bytes())
    metadata = {"version": 1, "step": metadata["step"], "layout": metadata["layout"]}
    (directory / "checkpoint.json").write_text(json.dumps(metadata))


@requires_cpu
def test_run_resumed_from_both_checkpoint_versions_equals_an_uninterrupted_run(
    arguments, run_stages, tmp_path
):
    arguments = [*arguments, "variant=paper", "train.steps=16", "train.keep=last", "train.validate_every=9"]
    shutil.copytree(tmp_path / "out", tmp_path / "uninterrupted")
    expected = run_stages("train", *arguments, f"out={tmp_path / 'uninterrupted'}")
    for step, signal_number in ((9, signal.SIGTERM), (13, signal.SIGUSR2)):
        with pytest.raises(Interrupted, match=f"at step {step} of 16"):
            run_stages("train", *arguments, progress=SignallingProgress("steps", step, signal_number))
    (path,) = tmp_path.glob("out/training/mixed-paper-*/checkpoints/*/weights.safetensors")
    assert len(load_file(path)) == len(read_weights(expected, "paper"))  # no frozen weights
    downgrade_checkpoint(path.parent)
    resumed = run_stages("train", *arguments)
    torch.testing.assert_close(
        read_weights(resumed, "paper"), read_weights(expected, "paper"), atol=0, rtol=0
    )
    assert read_validation_rows(resumed) == read_validation_rows(expected)


def test_parameter_order_is_that_of_release_0_2_optimizer_states():
    layers = [f"up.{block}.attn{index}.to_q" for block in (0, 1) for index in (1, 2)]
    shapes = AdapterShapes(8, 4, dict.fromkeys(layers, (8, 8)), {"up.0.attn2": 8, "up.1.attn2": 8})
    adapter = Adapter(get_condition("horizon", AdapterSettings(branch="decoupled", rank=2)), shapes)
    block_order = """
        attn1.to_q.lora_A attn1.to_q.lora_B attn2.to_q.lora_A attn2.to_q.lora_B
        attn2.attention.to_k.down attn2.attention.to_k.up attn2.attention.to_v.down attn2.attention.to_v.up
    """
    expected = [f"layers.up.{block}.{name}" for block in (0, 1) for name in block_order.split()]
    expected += ["encoder.mlp.0", "encoder.mlp.2", "encoder.mlp.3", "encoder.norm"]
    assert [
        name.removesuffix(".weight") for name, _ in adapter.named_parameters() if "bias" not in name
    ] == expected


@requires_cpu
def test_resumed_small_base_equals_an_uninterrupted_one(trained, tiny, run_stages, tmp_path):
    arguments = [*tiny, "variant=baseline", f"out={tmp_path}"]
    for unit in ("autoencoder steps", "denoiser steps"):
        with pytest.raises(Interrupted):
            run_stages("train", *arguments, progress=SignallingProgress(unit, 3))
    run_stages("train", *arguments)
    paths = sorted((tmp_path / "base").rglob("*.safetensors"))
    assert len(paths) == 3
    for path in paths:
        assert path.read_bytes() == (trained.output_directory / path.relative_to(tmp_path)).read_bytes()


@requires_cpu
def test_full_disk_during_a_save_loses_one_interval(trained, arguments, run_stages, monkeypatch, capsys):
    def fail_at_step_4(state, path, save=torch.save):
        if state["state"][0]["step"] == 4:
            path.write_bytes(b"partial")
            raise OSError(28, "No space left on device")
        save(state, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", fail_at_step_4)
        run_stages("train", *arguments)
    resumed = run_stages("train", *arguments)
    log = capsys.readouterr().err
    assert "Discarding the incomplete checkpoint" in log and "Resuming from step 2" in log
    torch.testing.assert_close(read_weights(resumed), read_weights(trained), atol=0, rtol=0)


def test_diverged_run_names_the_step_and_exports_nothing(arguments, run_stages, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "anchorcomp.training.trainer.OptimizationConfig.compute_learning_rate", lambda *_: 1e30
    )
    with pytest.raises(UserError, match=r"diverged by step \d"):
        run_stages("train", *arguments)
    assert not (tmp_path / "out/adapters").exists()


def test_changed_settings_archive_an_adapter_and_reverting_restores_it(arguments, run_stages, capsys):
    first = read_weights(run_stages("train", *arguments))
    second = read_weights(run_stages("train", *arguments, "train.seed=1"))
    assert "The earlier mixed-placed" in capsys.readouterr().err
    assert compute_mean_distance(first, second) > 1e-3
    torch.testing.assert_close(read_weights(run_stages("train", *arguments)), first, atol=0, rtol=0)
    assert "steps" not in capsys.readouterr().err


def test_adapter_without_weights_or_backup_is_trained_again(trained, arguments, run_stages):
    output_directory = run_stages("train", *arguments).output_directory
    (output_directory / "adapters/mixed-placed/adapter.safetensors").unlink()
    shutil.rmtree(next(output_directory.glob("training/mixed-placed-*/backup")))
    for path in output_directory.glob("training/mixed-placed-*/validation/*/weights.safetensors"):
        path.unlink()
    assert read_weights(run_stages("train", *arguments)).keys() == read_weights(trained).keys()


def test_validation_samples_stay_fixed_when_settings_change_during_a_run(arguments, run_stages):
    with pytest.raises(Interrupted):
        run_stages("train", *arguments, progress=SignallingProgress("steps", 5, signal.SIGINT))
    rows = read_validation_rows(run_stages("train", *arguments, "generate.targets=0.1"))
    assert {row["target_y"] for row in rows if row["step"] == "6"} == {"0.3", "0.5", "0.7"}


def test_external_deepspeed_config_is_refused(arguments, run_stages, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "deepspeed.json")
    with pytest.raises(UserError, match=r"override train\.batch and train\.clip_norm"):
        run_stages("train", *arguments)


def compute_mean_distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).abs().mean().item()


@requires_cpu
@pytest.mark.parametrize("setting", ["train.micro_batch=1", "train.gradient_checkpointing=true"])
def test_memory_settings_do_not_change_the_weights(trained, arguments, run_stages, setting):
    assert (
        compute_mean_distance(read_weights(run_stages("train", *arguments, setting)), read_weights(trained))
        < 1e-5
    )


def test_adapter_stays_float32_under_deepspeed_with_a_bf16_base(trained, arguments, run_stages):
    pytest.importorskip("deepspeed")
    weights = read_weights(run_stages("train", *arguments, "train.deepspeed=true", "train.precision=bf16"))
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}
    assert any(
        not torch.equal(tensor, tensor.bfloat16().float())
        for name, tensor in weights.items()
        if "layers." in name
    )
    assert 0 < compute_mean_distance(weights, read_weights(trained)) < 0.01
