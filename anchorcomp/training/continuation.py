"""`train.resume`: starts a run from the final checkpoint of a finished run with fewer steps."""

__lazy_modules__ = ["anchorcomp.training.checkpoints"]

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from anchorcomp.training.checkpoints import write_weights_checkpoint
from anchorcomp.training.runs import TrainingRun, read_record
from anchorcomp.utils.errors import require
from anchorcomp.utils.fingerprint import is_well_formed
from anchorcomp.utils.progress import Progress


def list_finished_step_counts(output_directory: Path) -> list[int]:
    """Return the values of `train.steps` with which adapters were trained, in decreasing order."""
    paths = [*output_directory.glob("adapters/*/adapter.json")]
    paths += output_directory.glob("training/*/[!.]*/adapter.json")
    counts = set()
    for path in paths:
        with suppress(FileNotFoundError):  # another task of the array is installing this result
            if is_well_formed(path):
                settings = read_record(path.parent).get("settings")  # absent before 0.3
                counts.add((settings["train"] if settings else json.loads(path.read_bytes()))["steps"])
    return sorted(counts, reverse=True)


def continue_finished_run(run: TrainingRun, candidates: Iterable[TrainingRun], progress: Progress) -> None:
    """Give `run` the checkpoint and validations of the first finished candidate, unless it has started."""
    if any(run.checkpoint_directory.glob("step-*")):
        return
    source = next(filter(None, (candidate.find_finished_directory() for candidate in candidates)), None)
    if source is None:
        progress.log(
            "train.resume=true, but no finished run differs only by fewer train.steps. Starting at 0."
        )
        return
    run.link_state(source)
    if any(run.checkpoint_directory.glob("step-*")):
        progress.log(f"Continuing {source.name}.")
        return
    weights = sorted(source.glob("validation/[0-9]*[0-9]/weights.safetensors"))  # all that 0.3 and 0.2 kept
    require(
        bool(weights) and is_well_formed(weights[-1]),
        f"train.resume=true, but {source} has no checkpoint and no intact weights. Set train.resume=false.",
    )
    write_weights_checkpoint(run.checkpoint_directory, int(weights[-1].parent.name), weights[-1])
    progress.log(f"Continuing {source.name} from its weights. It has no optimizer state.")
