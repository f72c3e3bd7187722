"""Checkpoints of the trainable weights and the optimizer's state, written atomically."""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import recursively_apply
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from anchorcomp.steering.adapter import migrate_weights
from anchorcomp.utils.concurrency import BackgroundWriter
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import atomic_write, commit_path, read_json, remove_path, write_json

VERSION = 2  # version 1 has no checksums, and the tensor names of adapter format 2
_PLAIN_LAYOUT = "no DeepSpeed"
_METADATA_FILE, _WEIGHTS_FILE, _OPTIMIZER_FILE = "checkpoint.json", "weights.safetensors", "optimizer.pt"
_DEEPSPEED_TAG = "zero2"
_LOAD_ERRORS = (
    AssertionError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError, SafetensorError,
    pickle.UnpicklingError,
)  # fmt: skip


class CheckpointStore:
    """Keeps the latest checkpoint of `model` in `directory`. Every process calls every method.

    `engine` and `optimizer` come from `accelerator.prepare`; `engine` wraps `model`. The optimizer's state is
    stored by position, so the order of `model.parameters()` is part of the format.
    """

    def __init__(
        self, directory: Path, accelerator: Accelerator, model: nn.Module, engine: Any, optimizer: Any
    ) -> None:
        self._directory, self._accelerator = directory, accelerator
        self._engine, self._optimizer = engine, optimizer
        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self._is_sharded = accelerator.distributed_type == DistributedType.DEEPSPEED
        self._layout = (
            f"DeepSpeed on {accelerator.num_processes} processes" if self._is_sharded else _PLAIN_LAYOUT
        )
        self._temporary_path = directory / "unfinished"  # a fixed name, because every rank writes in it

    def save_step(self, step: int, writer: BackgroundWriter) -> None:
        """Copy the state of `step`, and have `writer` store it and delete earlier checkpoints.

        DeepSpeed writes its own files first, on every process's main thread.
        """
        writer.wait_for_write()  # it uses the temporary path
        state = None
        if self._is_sharded:
            self._accelerator.wait_for_everyone()
            self._engine.save_checkpoint(
                self._temporary_path, tag=_DEEPSPEED_TAG, save_latest=False, exclude_frozen_parameters=True
            )
            self._accelerator.wait_for_everyone()
        elif self._accelerator.is_main_process:
            # The names have the prefix that the engine gives them.
            weights = {f"model.{name}": tensor for name, tensor in self._parameters.items()}
            state = recursively_apply(_copy_to_host, (weights, self._optimizer.state_dict()))
        if self._accelerator.is_main_process:
            writer.submit_write(self._write_checkpoint, step, state)

    def load_latest(self, log_message: Callable[[str], None]) -> int:
        """Load the latest checkpoint and return its step, or 0 if there is none."""
        if self._accelerator.is_main_process and self._temporary_path.exists():
            log_message(f"Discarding the incomplete checkpoint {self._temporary_path}.")
            remove_path(self._temporary_path)
        self._accelerator.wait_for_everyone()
        if not (paths := self._list_checkpoints()):
            return 0
        try:
            step = self._load_checkpoint(paths[-1])
        except torch.OutOfMemoryError:
            raise
        except _LOAD_ERRORS as error:
            raise UserError(
                f"The checkpoint {paths[-1]} is damaged ({type(error).__name__}: {error}). "
                "Restore it, or delete that directory to train from step 0."
            ) from error
        log_message(f"Resuming from step {step}.")
        return step

    def _write_checkpoint(self, step: int, state: tuple[dict[str, Tensor], dict[str, Any]] | None) -> None:
        path = self._temporary_path
        if state is not None:
            weights, optimizer_state = state
            path.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path / _WEIGHTS_FILE)
            torch.save(optimizer_state, path / _OPTIMIZER_FILE)
        checksums = {
            file.relative_to(path).as_posix(): _compute_checksum(file)
            for file in path.rglob("*")
            if file.is_file()
        }
        metadata = {"step": step, "layout": self._layout, "checksums": checksums}
        write_json(path / _METADATA_FILE, metadata, version=VERSION)
        commit_path(path, self._directory / f"step-{step:09d}")
        for earlier_path in self._list_checkpoints()[:-1]:
            remove_path(earlier_path)

    def _load_checkpoint(self, path: Path) -> int:
        metadata = read_json(path / _METADATA_FILE, version=VERSION)
        require(
            metadata["layout"] == self._layout,
            f"{path} was saved with {metadata['layout']}, and cannot resume with {self._layout}. "
            "Restore train.deepspeed, train.nodes and train.processes, or delete it to train from step 0.",
        )
        for name, checksum in dict(metadata.get("checksums", {})).items():
            if _compute_checksum(path / name) != checksum:
                raise ValueError(f"{name} does not match its checksum")
        if self._is_sharded:
            loaded_path, _ = self._engine.load_checkpoint(
                path, tag=_DEEPSPEED_TAG, custom_load_fn=lambda src, dst: self._load_weights(src)
            )
            if loaded_path is None:  # DeepSpeed only logs a warning
                raise FileNotFoundError(f"{_DEEPSPEED_TAG}/ has no model states")
        else:
            self._load_weights(load_file(path / _WEIGHTS_FILE))
            if metadata.get("has_optimizer", True):
                self._optimizer.load_state_dict(torch.load(path / _OPTIMIZER_FILE, "cpu", weights_only=True))
        return int(metadata["step"])

    @torch.no_grad()
    def _load_weights(self, stored: Mapping[str, Tensor]) -> None:
        """Load `stored`, whose names start with the wrapper's attribute. Version 1 has peft's ".default"."""
        weights = {
            name.partition(".")[2].replace(".default.", "."): tensor for name, tensor in stored.items()
        }
        weights |= migrate_weights(weights)  # only an adapter's parameters have the migrated names
        for name, parameter in self._parameters.items():
            if weights[name].shape != parameter.shape:
                raise ValueError(f"{name} has shape {list(weights[name].shape)}, not {list(parameter.shape)}")
            parameter.copy_(weights[name])

    def _list_checkpoints(self) -> list[Path]:
        return sorted(self._directory.glob("step-*"))


def write_weights_checkpoint(directory: Path, step: int, weights_path: Path) -> None:
    """Write a checkpoint of `step` from an adapter's weights file. The optimizer starts with no state."""
    weights = {f"model.{name}": tensor for name, tensor in migrate_weights(load_file(weights_path)).items()}
    with atomic_write(directory / f"step-{step:09d}") as path:
        metadata = {"step": step, "layout": _PLAIN_LAYOUT, "has_optimizer": False}
        write_json(path / _METADATA_FILE, metadata, version=VERSION)
        save_file(weights, path / _WEIGHTS_FILE)


def _copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
