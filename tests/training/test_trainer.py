"""The training loop, on a linear model."""

import json
import multiprocessing
import os
import signal
import threading
import time
from dataclasses import replace
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.overrides import TorchFunctionMode

from anchorcomp.training.muon import Muon
from anchorcomp.training.trainer import OptimizationConfig, Trainer, ValidationResult
from anchorcomp.utils.errors import Interrupted, UserError
from anchorcomp.utils.progress import Progress

CONFIG = OptimizationConfig(steps=12, batch_size=4, learning_rate=0.1, warmup_steps=2)


class RandomDataset:
    def __init__(self):
        self.threads = set()

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        return torch.randn(3, generator=torch.Generator().manual_seed(index)), index


def fit_model(trainer, config=CONFIG, on_pass=None, dataset=None, **options):
    """Return the last step and the trained model. `on_pass` receives the model and the 1-based step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 2))

    def compute_loss(batch):
        features, indices = batch
        if on_pass:
            on_pass(model, indices[0] // config.batch_size + 1)
        return (model(features) - 1).square().mean()

    optimizer = torch.optim.AdamW(model.parameters(), fused=not trainer.use_deepspeed)
    return trainer.fit(model, compute_loss, optimizer, dataset or RandomDataset(), config, **options), model


def signal_at_step_5(model, step):
    if step == 5:
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGUSR2)


@pytest.fixture
def trainer(tmp_path):
    return Trainer(Progress("test"), checkpoint_directory=tmp_path / "checkpoints", checkpoint_interval=4)


@pytest.fixture
def checkpoint(trainer):
    with pytest.raises(Interrupted, match="at step 5 of 12"):
        fit_model(trainer, on_pass=signal_at_step_5)
    (path,) = trainer.checkpoint_directory.iterdir()
    return path


def test_learning_rate_warms_up_linearly_then_decays_once():
    config = replace(CONFIG, steps=100, warmup_steps=10, learning_rate=1e-4)
    rates = [config.compute_learning_rate(step) for step in range(1, 101)]
    assert rates[:10] == pytest.approx([1e-5 * step for step in range(1, 11)])
    assert rates[10:] == sorted(rates[10:], reverse=True)
    assert rates[55] == pytest.approx(0.5e-4) and 0 < rates[-1] < 1e-7


def test_resumed_training_equals_uninterrupted_training(trainer, checkpoint):
    steps = []
    _, resumed = fit_model(trainer, on_pass=lambda _, step: steps.append(step))
    _, expected = fit_model(Trainer(Progress("test")))
    assert steps == list(range(6, 13))
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("file_name", ["checkpoint.json", "weights.safetensors", "optimizer.pt"])
@pytest.mark.parametrize("damage", ["truncated", "deleted", "truncated in version 1"])
def test_damaged_checkpoint_is_named(trainer, checkpoint, file_name, damage):
    if damage.endswith("version 1"):
        metadata = {"version": 1, "step": 5, "layout": "no DeepSpeed"}
        (checkpoint / "checkpoint.json").write_text(json.dumps(metadata))
    path = checkpoint / file_name
    path.write_bytes(path.read_bytes()[:30])
    if damage == "deleted":
        path.unlink()
    with pytest.raises(UserError, match=checkpoint.name):
        fit_model(trainer)


def test_checkpoint_with_a_changed_byte_is_named(trainer, checkpoint):
    path = checkpoint / "weights.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(UserError, match=rf"{checkpoint.name}.*weights\.safetensors"):
        fit_model(trainer)


def test_newer_checkpoint_is_named(trainer, checkpoint):
    (checkpoint / "checkpoint.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match=rf"{checkpoint.name}.*version 99"):
        fit_model(trainer)


@pytest.mark.parametrize(("nan_step", "detection_step"), [(5, 6), (7, 8)])
def test_non_finite_weights_are_neither_saved_nor_validated(trainer, nan_step, detection_step):
    def poison_gradient(model, step):
        if step == nan_step:
            model[1].bias.register_hook(lambda gradient: gradient * torch.nan)

    def validate(step):
        assert step < nan_step
        return ValidationResult(0.0)

    with pytest.raises(UserError, match=f"diverged by step {detection_step}"):
        fit_model(trainer, on_pass=poison_gradient, validate=validate, validation_interval=6)
    assert [path.name for path in trainer.checkpoint_directory.iterdir()] == ["step-000000004"]


def test_validation_stops_training_early_and_again_after_a_restart(trainer):
    validated_steps = []

    def validate(step):
        validated_steps.append(step)
        return ValidationResult(0.0, should_stop=step == 8)

    for _ in range(2):
        assert fit_model(trainer, validate=validate, validation_interval=4)[0] == 8
    assert validated_steps == [4, 8, 8]


def test_examples_load_off_the_main_thread_and_steps_read_no_tensor_values():
    dataset, current_step, read_steps = RandomDataset(), [0], set()

    class RecordHostReads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy"):
                read_steps.add(current_step[-1])
            return function(*args, **kwargs or {})

    with RecordHostReads():
        fit_model(
            Trainer(Progress("test")), on_pass=lambda _, step: current_step.append(step), dataset=dataset
        )
    assert read_steps - {0} == {10, 12}
    assert dataset.threads and threading.main_thread() not in dataset.threads


def test_a_slow_checkpoint_holds_its_own_step_while_training_continues(trainer, monkeypatch):
    has_advanced, saved, expected = threading.Event(), [], []

    def save_after_step_6(weights, path):
        assert has_advanced.wait(10)
        saved.append(weights["model.1.weight"].clone())
        save_file(weights, path)

    def record_weights(model, step):
        expected.append(model[1].weight.detach().to("cpu", copy=True))
        if step == 6:
            has_advanced.set()

    monkeypatch.setattr("anchorcomp.training.checkpoints.save_file", save_after_step_6)
    fit_model(trainer, on_pass=record_weights)
    assert torch.equal(saved[0], expected[4]) and torch.equal(saved[1], expected[8])


@pytest.mark.parametrize("on_pass", [None, signal_at_step_5])
def test_a_failed_checkpoint_fails_the_training(trainer, monkeypatch, on_pass):
    monkeypatch.setattr("anchorcomp.training.checkpoints.save_file", Mock(side_effect=OSError("disk full")))
    trainer.checkpoint_interval = 100
    with pytest.raises(OSError, match="disk full"):
        fit_model(trainer, on_pass=on_pass)


def test_a_failed_checkpoint_stops_training_before_the_next_one(trainer, monkeypatch):
    steps = []

    def record_step(model, step):
        steps.append(step)
        time.sleep(0.2 * (step > 4))  # the write fails meanwhile

    monkeypatch.setattr("anchorcomp.training.checkpoints.save_file", Mock(side_effect=OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        fit_model(trainer, on_pass=record_step)
    assert steps[-1] < 8


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_loader_processes_survive_a_stop_signal_and_give_the_same_weights(trainer):
    other_children = set(multiprocessing.active_children())

    def signal_every_process(model, step):
        if step == 5:
            first, second = set(multiprocessing.active_children()) - other_children
            for pid, number in product((first.pid, second.pid), (signal.SIGTERM, signal.SIGUSR2)):
                os.kill(pid, number)
            first.join(0.2)
            assert first.is_alive() and second.is_alive()
        signal_at_step_5(model, step)

    trainer.worker_count = 2
    with pytest.raises(Interrupted, match="at step 5"):
        fit_model(trainer, on_pass=signal_every_process)
    _, resumed = fit_model(trainer)
    assert set(multiprocessing.active_children()) <= other_children
    _, expected = fit_model(Trainer(Progress("test")))
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_tracker_receives_hyperparameters_metrics_and_images(tmp_path):
    fit_model(
        Trainer(Progress("test"), tracker="tensorboard", log_directory=tmp_path),
        validate=lambda step: ValidationResult(0.25, [np.zeros((4, 6, 3), np.uint8)] * 2),
        hyperparameters={"variant": "placed"},
    )
    events = EventAccumulator(str(tmp_path / "log")).Reload()
    for name in ("loss", "learning_rate", "gradient_norm", "examples_per_second"):
        assert [event.step for event in events.Scalars(f"steps/{name}") if event.value > 0] == [10, 12]
    assert [event.value for event in events.Scalars("validation/error")] == [0.25]
    assert [(image.width, image.height) for image in events.Images("validation/images")] == [(12, 4)]
    hyperparameters = next(tmp_path.rglob("hparams.yml")).read_text()
    assert "variant: placed" in hyperparameters and "learning_rate: 0.1" in hyperparameters


def test_wandb_is_offline_and_writes_in_the_run_directory(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.delenv("WANDB_MODE", raising=False)
    fit_model(
        Trainer(Progress("test"), tracker="wandb", log_directory=tmp_path),
        validate=lambda step: ValidationResult(0.25, [np.zeros((4, 6, 3), np.uint8)]),
    )
    (log_path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"gradient_norm" in log_path.read_bytes() and b"warmup_steps" in log_path.read_bytes()
    assert list(log_path.parent.rglob("*.png"))


def test_timed_schedule_ends_with_the_clock_and_scales_each_group(monkeypatch):
    model, now, rates = nn.Linear(3, 2), [0.0], []
    monkeypatch.setattr("anchorcomp.training.trainer.time.monotonic", lambda: now[0])
    optimizer = Muon([model.weight])
    optimizer.add_parameters([model.bias], lr_scale=0.5)

    def compute_loss(batch):
        now[0] += 1
        rates.append([group["lr"] for group in optimizer.param_groups])
        return model(batch[0]).square().mean()

    config = replace(CONFIG, steps=1000, warmup_steps=40, seconds=4)
    assert Trainer(Progress("test")).fit(model, compute_loss, optimizer, RandomDataset(), config) == 5
    assert all(scaled == 0.5 * rate for rate, scaled in rates)
    assert rates[3][0] == pytest.approx(0.053, abs=0.001)


def test_deepspeed_resumes_on_one_process_and_leaves_plain_training_usable(trainer):
    pytest.importorskip("deepspeed")
    trainer.use_deepspeed = True
    with pytest.raises(Interrupted):
        fit_model(trainer, on_pass=signal_at_step_5)
    assert list(trainer.checkpoint_directory.glob("step-*/zero2/*optim_states.pt"))
    _, resumed = fit_model(trainer)
    _, expected = fit_model(Trainer(Progress("test")))
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)
