"""Sets up accelerate for one process or several, on CPUs or GPUs, with or without DeepSpeed."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from torch import Tensor

from anchorcomp.utils.errors import require

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
COLLECTIVE_TIMEOUT = timedelta(hours=2)  # the other ranks wait while rank 0 validates; NCCL allows 10 minutes


def connect_processes() -> PartialState:
    """Join the job's process group, which then stays connected for the job's next task."""
    # This must precede `Accelerator`, which would make each CPU rank a group of one.
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=COLLECTIVE_TIMEOUT)
    started_count = int(os.environ.get("WORLD_SIZE", "1"))
    require(
        state.num_processes == started_count,
        f"WORLD_SIZE={started_count}, but {state.num_processes} processes are connected. Check the launcher.",
    )
    require(
        not {"ACCELERATE_DEEPSPEED_CONFIG_FILE", "ACCELERATE_DEEPSPEED_ZERO_STAGE"} & os.environ.keys(),
        "accelerate was given a DeepSpeed config, which would override train.batch and train.clip_norm. "
        "Remove it and set train.deepspeed=true.",
    )
    return state


def split_batch(batch_size: int, max_micro_batch_size: int | None, process_count: int) -> tuple[int, int]:
    """Return the examples in one forward pass, and each process's passes in one optimizer step."""
    require(
        batch_size % process_count == 0,
        f"The batch size {batch_size} does not split over {process_count} processes. Make it a multiple.",
    )
    local_size = batch_size // process_count
    limit = min(max_micro_batch_size or local_size, local_size)
    micro_batch_size = max(size for size in range(1, limit + 1) if local_size % size == 0)
    return micro_batch_size, local_size // micro_batch_size


@contextmanager
def open_accelerator(
    micro_batch_size: int,
    pass_count: int,
    *,
    clip_norm: float,
    use_deepspeed: bool,
    tracker: str,
    log_directory: Path | None,
    hyperparameters: Mapping[str, Any],
) -> Iterator[Accelerator]:
    """Yield an accelerator whose tracker has recorded `hyperparameters`. Call `connect_processes` first.

    Mixed precision is left to the model: DeepSpeed's bf16 mode would cast the trainable weights too.
    """
    with ExitStack() as stack:
        plugin = None
        if use_deepspeed:
            stack.enter_context(_scope_deepspeed_state())
            zero2_config = {
                "zero_optimization": {"stage": 2},
                "train_micro_batch_size_per_gpu": micro_batch_size,
                "gradient_accumulation_steps": pass_count,
                "gradient_clipping": clip_norm,
            }
            plugin = DeepSpeedPlugin(hf_ds_config=zero2_config)
        accelerator = Accelerator(
            cpu=not torch.cuda.is_available() and not use_deepspeed,  # cpu=True silently drops the plugin
            mixed_precision="no",
            gradient_accumulation_steps=pass_count,
            deepspeed_plugin=plugin,
            log_with=None if tracker == "none" else tracker,
            project_dir=log_directory,
        )
        require(
            (accelerator.distributed_type == DistributedType.DEEPSPEED) == use_deepspeed,
            f"train.deepspeed={use_deepspeed}, but accelerate chose {accelerator.distributed_type.value}. "
            "Remove use_cpu and the DeepSpeed options from accelerate's config.",
        )
        # wandb would upload by default, which hangs on an offline node, and write in the working directory.
        wandb_options = {"mode": os.environ.get("WANDB_MODE", "offline"), "dir": log_directory}
        accelerator.init_trackers(
            os.environ.get("WANDB_PROJECT", "anchorcomp") if tracker == "wandb" else "log",
            {name: value for name, value in hyperparameters.items() if value is not None},
            {"wandb": wandb_options | {"name": log_directory and log_directory.name}},
        )
        for active_tracker in accelerator.trackers:  # `end_training` would also disconnect the processes
            stack.callback(active_tracker.finish)
        yield accelerator


@contextmanager
def _scope_deepspeed_state() -> Iterator[None]:
    """Prepare accelerate's global state for DeepSpeed, and restore it for the process's next task."""
    state = PartialState()
    original_type, environment = state.distributed_type, {"ACCELERATE_USE_DEEPSPEED": "true"}
    if original_type == DistributedType.NO:  # with no launcher, DeepSpeed would look for MPI
        environment |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        if not torch.distributed.is_initialized():
            backend = torch.distributed.get_default_backend_for_device(state.device)
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    if state.device.type == "cpu":
        # DeepSpeed would spend minutes compiling this all-reduce, which only its inference engine needs.
        import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False
    AcceleratorState._reset_state()
    try:
        with patch_environment(**environment):
            yield
    finally:
        AcceleratorState._reset_state()
        state.distributed_type = original_type


def reduce_any(accelerator: Accelerator, flag: bool) -> Tensor:
    """Return a scalar on the device that is non-zero if `flag` is true on any process."""
    return accelerator.reduce(torch.full((), float(flag), device=accelerator.device), "sum")


class StopSignal:
    """Records Ctrl-C, preemption and the time-limit warning, so that all processes stop after one step."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._is_received = accelerator, False
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        def record_signal(*_: object) -> None:
            self._is_received = True

        with ExitStack() as stack:
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, record_signal))
            yield

    def poll_processes(self) -> bool:
        """Return whether any process received a signal. Every process calls this once a step.

        On several GPUs the answer is the previous step's, so that the host never waits for the current one.
        """
        if self._accelerator.num_processes == 1:
            return self._is_received
        flag = reduce_any(self._accelerator, self._is_received)
        if not flag.is_cuda:
            return bool(flag)
        previous = self._pending
        self._pending = flag.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
        if previous is None:
            return False
        previous_flag, copy_event = previous
        copy_event.synchronize()
        return bool(previous_flag)
