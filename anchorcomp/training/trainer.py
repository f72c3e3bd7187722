"""The training loop and its set-up, for every network that this package trains."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import Dataset

from anchorcomp.config.training import TrainSettings
from anchorcomp.training.checkpoints import CheckpointStore
from anchorcomp.training.distributed import (
    StopSignal,
    connect_processes,
    open_accelerator,
    reduce_any,
    split_batch,
)
from anchorcomp.training.loader import load_batches
from anchorcomp.training.runs import TrainingRun
from anchorcomp.utils.concurrency import BackgroundWriter
from anchorcomp.utils.errors import Interrupted, require
from anchorcomp.utils.progress import Progress

REPORT_INTERVAL = 10  # steps; reading the loss makes the host wait for the device


@dataclass(frozen=True, kw_only=True)
class OptimizationConfig:
    """The budget and learning-rate schedule of one call of `Trainer.fit`."""

    steps: int
    batch_size: int  # examples in one optimizer step, over all processes
    learning_rate: float  # the peak, which a parameter group's `lr_scale` multiplies
    warmup_steps: int
    max_micro_batch_size: int | None = None  # examples in one forward pass of one process
    clip_norm: float = 1.0  # 0 disables clipping
    seed: int = 0
    # If set, the schedule advances by `steps` in this time, whatever the actual step count.
    # For one process without checkpoints.
    seconds: float | None = None

    def compute_learning_rate(self, step: float) -> float:
        """Return the learning rate of `step`, counted from 1: a linear warm-up, then a cosine decay."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        fraction = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.learning_rate * (1 + math.cos(math.pi * fraction)) / 2


class ValidationResult(NamedTuple):
    error: float
    images: Sequence[np.ndarray] = ()  # uint8 [H, W, 3] of one size, for the tracker
    should_stop: bool = False  # ends training at this step


class Trainer:
    """Trains on one process or several. Every process of the job constructs it and calls its methods.

    With `checkpoint_directory`, `fit` resumes from it, and a stop signal saves a checkpoint and raises
    Interrupted. `tracker` is one of accelerate's, or "none", and writes under `log_directory`.
    """

    def __init__(
        self,
        progress: Progress,
        *,
        checkpoint_directory: Path | None = None,
        checkpoint_interval: int = 500,
        tracker: str = "none",
        log_directory: Path | None = None,
        use_deepspeed: bool = False,
        worker_count: int = 0,
    ) -> None:
        self.progress, self.tracker, self.log_directory = progress, tracker, log_directory
        self.checkpoint_directory, self.checkpoint_interval = checkpoint_directory, checkpoint_interval
        self.use_deepspeed, self.worker_count = use_deepspeed, worker_count
        self._processes = connect_processes()
        self.device: torch.device = self._processes.device
        self.is_main_process: bool = self._processes.is_main_process

    @classmethod
    def from_run(
        cls, run: TrainingRun, train: TrainSettings, progress: Progress, *, use_deepspeed: bool = False
    ) -> Self:
        """Return a trainer that writes in `run`, with the checkpoints, tracker and workers of `train`."""
        return cls(
            progress,
            checkpoint_directory=run.checkpoint_directory,
            checkpoint_interval=train.checkpoint_every,
            tracker=train.tracker,
            log_directory=run.directory,
            use_deepspeed=use_deepspeed,
            worker_count=train.workers,
        )

    def log_message(self, message: str) -> None:
        """Write `message` to the log once, from the main process."""
        if self.is_main_process:
            self.progress.log(message)

    def wait_for_processes(self) -> None:
        self._processes.wait_for_everyone()

    def fit(
        self,
        model: nn.Module,
        compute_loss: Callable[[Any], Tensor],
        optimizer: torch.optim.Optimizer,
        dataset: Dataset[Any],
        config: OptimizationConfig,
        *,
        validate: Callable[[int], ValidationResult] | None = None,
        validation_interval: int = 500,
        hyperparameters: Mapping[str, str | float] | None = None,
        checkpoint_name: str = "",
        unit: str = "steps",
    ) -> int:
        """Train `model` in place and return the number of the last step. Its weights are then finite.

        `model` holds every trainable parameter. Frozen networks belong in `compute_loss`, which maps a batch
        on the device to a scalar: they are then not moved, broadcast or cast.

        `dataset[index]` runs on a background thread or in a loader process. It must accept any index from 0
        and depend on nothing else, so that resuming or changing the process count keeps the examples.

        `validate` runs on the main process every `validation_interval` steps and after the last. It runs
        again for the step from which training resumes, if that is one of them.

        `checkpoint_name` is a subdirectory, for a run with several calls. `unit` labels the step count.
        """
        process_count = self._processes.num_processes
        micro_batch_size, pass_count = split_batch(
            config.batch_size, config.max_micro_batch_size, process_count
        )
        with ExitStack() as stack:
            accelerator = stack.enter_context(
                open_accelerator(
                    micro_batch_size,
                    pass_count,
                    clip_norm=config.clip_norm,
                    use_deepspeed=self.use_deepspeed,
                    tracker=self.tracker,
                    log_directory=self.log_directory,
                    hyperparameters={**asdict(config), "processes": process_count, **(hyperparameters or {})},
                )
            )
            objective, optimizer = accelerator.prepare(_Objective(model, compute_loss), optimizer)
            parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
            step, checkpoints, stop_signal = 0, None, StopSignal(accelerator)
            if self.checkpoint_directory is not None:
                directory = self.checkpoint_directory / checkpoint_name
                checkpoints = CheckpointStore(directory, accelerator, model, objective, optimizer)
                step = checkpoints.load_latest(self.log_message)
                stack.enter_context(stop_signal.install_handlers())
            writer = stack.enter_context(BackgroundWriter())  # exits while the signals are still handled

            def is_validation_step(step: int, is_last: bool) -> bool:
                return validate is not None and (is_last or step % validation_interval == 0)

            is_last = step >= config.steps
            if step and is_validation_step(step, is_last):
                is_last |= self._run_validation(accelerator, validate, step)

            indices = _iter_indices(
                step, config.batch_size, micro_batch_size, pass_count, accelerator.process_index
            )
            batches = stack.enter_context(
                closing(load_batches(dataset, indices, self.device, self.worker_count))
            )
            metrics, clock = _StepMetrics(accelerator, config.batch_size, unit), _ScheduleClock(config)
            position = clock.get_position(step)
            while not is_last:
                step += 1
                learning_rate = config.compute_learning_rate(position + 1)
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group.get("lr_scale", 1.0)
                # Dropout, too, depends only on the step. The CPU generator keeps 32 bits of its seed.
                torch.manual_seed(hash((config.seed, step, accelerator.process_index)) % 2**32)
                objective.train()
                for batch in itertools.islice(batches, pass_count):
                    with accelerator.accumulate(objective):
                        loss = objective(send_to_device(batch, self.device, non_blocking=True))
                        accelerator.backward(loss)
                        if accelerator.sync_gradients:
                            norm = accelerator.clip_grad_norm_(parameters, config.clip_norm or math.inf)
                        optimizer.step()
                        optimizer.zero_grad()
                    metrics.add_loss(loss)

                position = clock.get_position(step)
                is_last, is_interrupted = position >= config.steps, stop_signal.poll_processes()
                should_validate = is_validation_step(step, is_last)
                should_save = is_last or is_interrupted or step % self.checkpoint_interval == 0
                if should_save or should_validate or step % REPORT_INTERVAL == 0:
                    mean_loss = metrics.report_interval(step, learning_rate, norm)
                    checked = parameters if should_save or should_validate else []
                    require(
                        math.isfinite(mean_loss) and _are_finite(checked),
                        f"Training diverged by step {step}: the loss ({mean_loss:.4g}) or the weights are "
                        f"not finite. Lower the learning rate from {config.learning_rate:g}.",
                    )
                if self.is_main_process:
                    self.progress(unit, int(position), config.steps, **metrics.latest)
                writer.check_write()
                if should_save and checkpoints is not None:
                    checkpoints.save_step(step, writer)
                    if is_last or is_interrupted:  # a launcher can kill every process when one exits
                        writer.wait_for_write()
                        accelerator.wait_for_everyone()
                if is_interrupted:
                    raise Interrupted(f"Stopped and saved at step {step} of {config.steps}.")
                if should_validate:
                    is_last |= self._run_validation(accelerator, validate, step)
                    metrics.restart_timer()
        return step

    def _run_validation(
        self, accelerator: Accelerator, validate: Callable[[int], ValidationResult] | None, step: int
    ) -> bool:
        """Run `validate` on the main process. Return, on every process, whether training should stop."""
        should_stop = False
        if self.is_main_process and validate is not None:
            error, images, should_stop = validate(step)
            self.progress.log(f"Validation at step {step}: error {error:.3f}")
            accelerator.log({"validation/error": error}, step)
            if len(images):
                _log_image(accelerator, "validation/images", np.hstack(images), step)
        return bool(reduce_any(accelerator, should_stop))


class _Objective(nn.Module):
    """Makes the loss the `forward` of a module that holds `model`, as gradient synchronisation requires."""

    def __init__(self, model: nn.Module, compute_loss: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self.compute_loss = model, compute_loss

    def forward(self, batch: Any) -> Tensor:
        return self.compute_loss(batch)


class _ScheduleClock:
    """Converts finished steps to a position in the schedule, from 0 to `config.steps`."""

    def __init__(self, config: OptimizationConfig) -> None:
        self._config, self._start_time = config, 0.0

    def get_position(self, step: int) -> float:
        steps, seconds = self._config.steps, self._config.seconds
        if seconds is None:
            return step
        if step <= 1:  # the first step's one-off costs do not count
            self._start_time = time.monotonic()
        return steps * min((time.monotonic() - self._start_time) / seconds, 1)


class _StepMetrics:
    """Accumulates losses on the device, and sends each interval's metrics to the tracker."""

    def __init__(self, accelerator: Accelerator, batch_size: int, unit: str) -> None:
        self._accelerator, self._batch_size, self._unit = accelerator, batch_size, unit
        self._losses: list[Tensor] = []
        self.latest: dict[str, float] = {}  # for the progress line
        self.restart_timer()

    def restart_timer(self) -> None:
        self._start_time = time.monotonic()

    def add_loss(self, loss: Tensor) -> None:
        self._losses.append(loss.detach().float())

    def report_interval(self, step: int, learning_rate: float, gradient_norm: Tensor | float) -> float:
        """Log and return the mean loss of all processes since the previous call."""
        loss = float(self._accelerator.reduce(torch.stack(self._losses).mean(), "mean"))
        example_count = self._batch_size * len(self._losses) / self._accelerator.gradient_accumulation_steps
        values = {
            "loss": loss,
            "learning_rate": learning_rate,
            "gradient_norm": float(gradient_norm),
            "examples_per_second": example_count / (time.monotonic() - self._start_time),
        }
        self._accelerator.log({f"{self._unit}/{name}": value for name, value in values.items()}, step)
        self._losses, self.latest = [], {"loss": loss}
        self.restart_timer()
        return loss


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    return not tensors or bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())


def _log_image(accelerator: Accelerator, key: str, image: np.ndarray, step: int) -> None:
    """Send `image` to the trackers for which accelerate implements images. Their arguments differ."""
    for tracker in accelerator.trackers:
        if tracker.name == "tensorboard":
            tracker.log_images({key: image[None]}, step, dataformats="NHWC")
        elif tracker.name in ("wandb", "swanlab"):
            tracker.log_images({key: [image]}, step)
        elif tracker.name in ("aim", "clearml"):
            tracker.log_images({key: image}, step)


def _iter_indices(
    finished_steps: int, batch_size: int, micro_batch_size: int, pass_count: int, rank: int
) -> Iterator[range]:
    """Yield the example indices of each forward pass of the process `rank`."""
    for step in itertools.count(finished_steps):
        for pass_index in range(pass_count):
            start = step * batch_size + (rank * pass_count + pass_index) * micro_batch_size
            yield range(start, start + micro_batch_size)
