"""Loads training batches ahead of the step that uses them, pinned if they are for a GPU."""

import itertools
import signal
from collections.abc import Callable, Generator, Iterator
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.training.distributed import STOP_SIGNALS
from anchorcomp.utils.concurrency import map_ahead

_PREFETCH_BATCH_COUNT = 4
_COLLATE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **default_collate_fn_map,
    PromptEmbeddings: lambda prompts, **_: PromptEmbeddings.concatenate(prompts),
    int: lambda integers, **_: tuple(integers),  # stay on the host
}


def load_batches(
    dataset: Dataset[Any], indices: Iterator[range], device: torch.device, worker_count: int
) -> Generator[Any]:
    """Yield the collated batch of each of `indices`, from `worker_count` processes or else from a thread."""
    loader = DataLoader(
        dataset,
        batch_sampler=map(list, indices),
        num_workers=worker_count,
        collate_fn=lambda examples: collate(examples, collate_fn_map=_COLLATE_FUNCTIONS),
        worker_init_fn=_ignore_stop_signals,
        multiprocessing_context="fork" if worker_count else None,  # a dataset's memory maps do not pickle
        generator=torch.Generator(),  # keeps the loader from advancing the global random state
    )
    batches, device_index = iter(loader), torch.cuda.current_device() if device.type == "cuda" else None

    def load_batch(_: object) -> Any:
        if device_index is None:
            return next(batches)
        with torch.cuda.device(device_index):  # the current device is a property of each thread
            return _pin_memory(next(batches))

    yield from map_ahead(load_batch, itertools.count(), 1, _PREFETCH_BATCH_COUNT)


def _ignore_stop_signals(worker_index: int) -> None:
    """Slurm can signal every process. A worker that exits would fail the step before its checkpoint."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _pin_memory(batch: Any) -> Any:
    def pin_leaf(leaf: Any) -> Any:
        return leaf.pin_memory() if isinstance(leaf, Tensor) else replace(leaf, **_pin_memory(vars(leaf)))

    return recursively_apply(
        pin_leaf, batch, test_type=lambda value: isinstance(value, Tensor) or is_dataclass(value)
    )
