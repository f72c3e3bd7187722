"""Sweeps, exported steps, warm starts, continued runs and the shared cache, with real training."""

import json
import shutil

import pytest
import torch

from anchorcomp.cli.main import main
from anchorcomp.config.loader import load_settings, save_settings
from anchorcomp.model.base import Base
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages import plan
from anchorcomp.stages.outputs import prepare_output_directory
from anchorcomp.steering.serialization import read_adapter, read_adapter_config
from anchorcomp.utils.errors import Interrupted, UserError
from anchorcomp.utils.hub import resolve_portable_path
from tests.training.test_adapter import SignallingProgress


@pytest.fixture
def arguments(trained, tiny, tmp_path):
    """The settings of a copy of the tiny experiment, whose `placed` and `paper` are trained."""
    shutil.copytree(trained.output_directory, tmp_path / "out")
    return [*tiny, f"out={tmp_path / 'out'}"]


def read_weights(directory):
    return torch.cat([tensor.flatten() for _, tensor in sorted(read_adapter(directory)[1].items())])


def run_cli(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def test_sweep_is_one_array_a_stage_and_trains_once_for_all_samplers(tiny, tmp_path):
    sweep = ["variant=placed,baseline", "train.seed=0,1,2", "variants.placed.sampler.steps=2,3"]
    steps = plan.plan_experiment(load_settings([*tiny, *sweep, "generate.shard_size=6", f"out={tmp_path}"]))
    assert {step.name: len(step.tasks) for step in steps if "mixed" in step.name} == {
        "train mixed-placed": 3,
        "export mixed-placed": 6,
        "generate mixed-placed": 6,
        "generate mixed-baseline": 1,
        "evaluate mixed-placed": 6,
        "evaluate mixed-baseline": 1,
    }
    assert all(need in steps[:index] for index, step in enumerate(steps) for need in step.needs)


def test_sweep_reuses_an_equal_run_and_stores_each_models_settings(arguments, run_stages, tmp_path, capsys):
    sweep = ["train.seed=0,1", "variants.placed.sampler.steps=1,2", "evaluate.steps=3", "generate.seeds=1"]
    settings = run_stages("generate", *arguments, *sweep)
    assert capsys.readouterr().err.count("Training on") == 1
    adapters = tmp_path / "out/adapters"
    first, second = (adapters / f"mixed-placed+seed={seed}+sampler.steps=1" for seed in (0, 1))
    assert torch.equal(read_weights(first), read_weights(adapters / "mixed-placed"))
    assert not torch.equal(read_weights(first), read_weights(second))
    assert json.loads((second / "run.json").read_text())["settings"]["train"]["seed"] == 1
    config = read_adapter_config(second.with_name(f"{second.name}+step=3"))
    assert (config.step, config.variant.sampler.steps) == (3, 1)
    assert {path.name for path in tmp_path.glob("out/pictures/*")} == {
        model.name for model in settings.models
    }
    tasks = [task for step in plan.plan_experiment(settings, "generate") for task in step.tasks]
    assert len(settings.models) == 8 and all(task.is_done(tmp_path / "out") for task in tasks)
    (report,) = plan.plan_experiment(load_settings([*arguments, "train.seed=2"]))[-1].tasks
    assert report.args["stale_models"] == sorted(model.name for model in settings.models)


def test_variant_with_its_own_frame_gets_its_own_encoding(arguments, run_stages, tmp_path):
    run_stages(
        "train",
        *arguments,
        "variant=placed,paper",
        "variants.paper.train.width=32",
        "variants.paper.train.steps=1",
    )
    configs = [
        read_adapter_config(tmp_path / "out/adapters" / name) for name in ("mixed-placed", "mixed-paper")
    ]
    assert [(config.width, config.steps) for config in configs] == [(64, 6), (32, 1)]


def test_any_validated_step_is_exported_and_starts_another_run(arguments, run_stages, tmp_path):
    out, exported = tmp_path / "out", tmp_path / "exported"
    save_settings(load_settings(arguments))
    step = 9 - read_adapter_config(out / "adapters/mixed-placed").step  # the one of 3 and 6 that is not kept
    assert "are 3, 6" in run_cli("export", f"out={out}", "--step=4", "--to", exported)
    assert run_cli("export", f"out={out}", f"--step={step}", "--to", exported) == 0
    assert "already exists" in run_cli("export", f"out={out}", "--to", exported)
    config = read_adapter_config(exported)
    assert config.step == step and resolve_portable_path(config.base, exported) == str(out / "base")
    assert not torch.equal(read_weights(exported), read_weights(out / "adapters/mixed-placed"))
    Sampler.load(str(out / "base"), exported)

    run_stages("train", *arguments, f"train.init={exported}", "train.learning_rate=0", "train.steps=1")
    torch.testing.assert_close(read_weights(out / "adapters/mixed-placed"), read_weights(exported))
    for invalid, message in {
        (
            f"train.init={exported}",
            "variant=paper",
        ): "it has adapter.branch=residual, and paper has decoupled",
        (f"train.init={out}/adapters/mixed-placed",): "this run would replace it",
        (f"train.init={tmp_path}",): "has no adapter.json",
        ("evaluate.steps=4",): "not a validated step",
    }.items():
        with pytest.raises(UserError, match=message):
            plan.plan_experiment(load_settings([*arguments, *invalid]))


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_finished_run_continues_to_more_steps(arguments, run_stages, tmp_path, capsys, has_checkpoint):
    if not has_checkpoint:  # as releases up to 0.3 left it
        shutil.rmtree(next(tmp_path.glob("out/training/mixed-placed-*/checkpoints")))
    run_stages("train", *arguments, "train.steps=8", "train.resume=true")
    log = capsys.readouterr().err
    assert "Resuming from step 6" in log and ("no optimizer state" in log) != has_checkpoint
    table = (tmp_path / "out/adapters/mixed-placed/validation.csv").read_text()
    assert {line.partition(",")[0] for line in table.splitlines()[1:]} == {"3", "6", "8"}


def test_interrupted_run_resumes_after_another_categorys_photo_is_added(
    trained, tiny, run_stages, tmp_path, capsys
):
    photos = shutil.copytree(trained.photo_directory / "desert", tmp_path / "photos/desert")
    arguments = [*tiny, f"data={photos.parent}", f"base={trained.base_source}", f"out={tmp_path}/out"]
    arguments += ["scenes.count=0", "category=desert"]
    with pytest.raises(Interrupted):
        run_stages("train", *arguments, progress=SignallingProgress("steps", 4))
    shutil.copytree(trained.photo_directory / "ocean", photos.with_name("ocean"))
    run_stages("train", *arguments)
    assert "Resuming from step 4" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/training/desert-placed-*"))) == 2


def test_experiments_share_encoded_shards(tiny, small_base, run_stages, tmp_path, monkeypatch):
    arguments = [*tiny, "scenes.count=4", "train.steps=1", f"base={small_base}", f"cache={tmp_path}/shared"]
    run_stages("train", *arguments, f"out={tmp_path}/first")
    monkeypatch.setattr(Base, "encode_images", None)
    run_stages("train", *arguments, f"out={tmp_path}/second")
    (first,), (second,) = (tmp_path.glob(f"{name}/cache/*/*.safetensors") for name in ("first", "second"))
    assert first.samefile(second)
    run_stages("train", *arguments, "train.caption_prefix=a ", f"out={tmp_path}/third")  # reuses the latents


def test_exported_step_and_its_images_are_stale_once_its_run_is_lost(arguments, run_stages, tmp_path):
    out = tmp_path / "out"
    settings = run_stages("generate", *arguments, "evaluate.steps=3", "generate.seeds=1")
    shutil.rmtree(out / "training")
    (out / "adapters/mixed-placed/adapter.safetensors").unlink()
    prepare_output_directory(settings)
    tasks = [task for step in plan.plan_experiment(settings, "generate") for task in step.tasks]
    assert [task.is_done(out) for task in tasks if "step=3" in task.shard] == [False, False]
