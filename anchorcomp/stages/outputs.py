"""Prepares an output directory for a run: its ledger, its archive, and the sampler stored in each adapter."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from anchorcomp.config.loader import SETTINGS_FILE
from anchorcomp.config.settings import SMALL, Settings
from anchorcomp.stages.migration import infer_ledger_entries
from anchorcomp.stages.task import (
    STAMPS_DIRECTORY,
    VERSION,
    Stamp,
    Task,
    find_damaged_outputs,
    get_settings_path,
    read_stamps,
)
from anchorcomp.steering.serialization import read_adapter_config
from anchorcomp.training.runs import TrainingRun
from anchorcomp.utils.errors import require
from anchorcomp.utils.fingerprint import Fingerprint, describe_damage, is_well_formed
from anchorcomp.utils.io import atomic_write, link_files, read_json, remove_path, write_json, write_text
from anchorcomp.utils.ledger import (
    ARCHIVE_DIRECTORY,
    LEDGER_FILE,
    RECORDED_NAMES,
    Ledger,
    create_collision_error,
    get_ledger,
    lock_file,
)
from anchorcomp.utils.progress import Progress

# The stages whose outputs are archived before different ones replace them.
RESULT_STAGES = ("generate", "evaluate", "refine_upscale", "refine_score", "report")
# The stages whose tasks read earlier outputs of any of their shards as a cache.
CACHING_STAGES = ("extract", "annotate", "encode")
# The stages that repair damaged outputs themselves: the merge reads corrections from anchors.csv.
SELF_REPAIRING_STAGES = ("anchors", "base", "segmenter", "train", "refine_train")
# For each stage that trains, how the STAGE/SHARD names of the results of its shard `{}` start.
_DEPENDENT_RESULTS = {
    "base": ("generate/", "evaluate/"),
    "segmenter": ("evaluate/",),
    "train": ("generate/{}-", "evaluate/{}-", "refine_"),
    "refine_train": ("refine_",),
}
BOOKKEEPING_DIRECTORIES = (STAMPS_DIRECTORY, "tasks", "orders", "logs")
MAX_REHASHED_BYTES = 100 << 20


def check_overlap(settings: Settings, input_paths: Iterable[Path]) -> None:
    """Raise UserError if an output path is inside one of `input_paths`, or the reverse, following links.

    An input directory may contain the whole of `out=`, which the scan for photos skips.
    """
    unused = {"scenes"} if not settings.scenes.count else set()
    unused |= {"base"} if settings.base != SMALL else set()
    names = sorted({*RECORDED_NAMES, *BOOKKEEPING_DIRECTORIES, ARCHIVE_DIRECTORY} - unused)
    out = settings.output_directory.resolve()
    outputs = {(out / name).resolve(): name for name in names}
    for input_path in input_paths:
        target = input_path.resolve()
        for output, name in outputs.items():
            is_skipped = output.is_relative_to(out) and out != target
            require(
                not target.is_relative_to(output) and (is_skipped or not output.is_relative_to(target)),
                f"The input {input_path} overlaps {out / name}, where anchorcomp writes its output. "
                "Choose another out=, or move the input.",
            )


def check_collisions(out: Path, tasks: Iterable[Task], paths: Iterable[Path]) -> None:
    """Raise UserError if `tasks`, whose outputs include `paths`, would overwrite the user's files."""
    has_ledger = (out / LEDGER_FILE).exists()
    ledger = get_ledger(out).refresh() if has_ledger else Ledger(out, infer_ledger_entries(out))
    ledger.check_all_writable([out / SETTINGS_FILE, *paths])
    if not ledger.is_recorded(out / SETTINGS_FILE):
        ledger.check_all_writable(
            out / "logs" / task.stage / f"{task.shard}.log"
            for task in tasks
            if not (out / "tasks" / task.stage / f"{task.shard}.lock").exists()
            and not task.get_stamp_path(out).exists()
        )
    for name in (*BOOKKEEPING_DIRECTORIES, ARCHIVE_DIRECTORY):
        if os.path.lexists(out / name) and not (out / name).is_dir():
            raise create_collision_error(out / name)


def prepare_output_directory(settings: Settings) -> bool:
    """Create the ledger if it is missing, and update what follows `settings` without a task.

    Return whether any finished task became unfinished.
    """
    create_ledger(settings.output_directory)
    with _lock_stamps(settings.output_directory):
        has_invalidated = _invalidate_results_of_lost_models(settings)
        _refresh_modification_times(settings.output_directory)
    update_adapter_samplers(settings)
    return has_invalidated


def _invalidate_results_of_lost_models(settings: Settings) -> bool:
    """Archive and remove the results of each damaged model without a backup. Return whether there is one.

    Training again gives other weights under the same digest, so nothing else would make them stale.
    """
    out, prefixes = settings.output_directory, []
    for stage, affected_prefixes in _DEPENDENT_RESULTS.items():
        for shard, stamp in read_stamps(out, stage).items():
            damaged = find_damaged_outputs(out, stamp)
            if (
                not damaged
                or TrainingRun.from_settings(settings, shard, stamp["digest"], out / stage).is_finished
            ):
                continue
            require(
                stage != "base" or not (out / "cache").exists(),
                f"{describe_damage(damaged[0])}, and it has no backup. The cache and adapters in {out} fit "
                "only that base. Restore it, or choose another out=.",
            )
            exported = [
                model.name for model in settings.models if settings.get_trained_model(model).name == shard
            ]
            for name in (shard, *exported):
                prefixes += [prefix.format(name) for prefix in (*affected_prefixes, "report/")]
                Task("export", name, "").get_stamp_path(out).unlink(missing_ok=True)
    stamps = {
        Task(stage, shard, "").get_stamp_path(out): stamp
        for stage in (RESULT_STAGES if prefixes else ())
        for shard, stamp in read_stamps(out, stage).items()
        if f"{stage}/{shard}".startswith(tuple(prefixes))
    }
    if names := [name for stamp in stamps.values() for name in stamp["outputs"]]:
        _archive_results(out, names, Progress("archive"))
    for path in [*(out / name for name in names), *stamps]:
        remove_path(path)
    return bool(prefixes)


def create_ledger(out: Path) -> None:
    """Give `out` a ledger of the files that anchorcomp has written there, unless it has one."""
    if (out / LEDGER_FILE).exists():
        return
    with _lock_stamps(out):
        if not (out / LEDGER_FILE).exists():
            entries = infer_ledger_entries(out)
            if SETTINGS_FILE in entries:  # the best record of what made the results in version 1 stamps
                write_text(get_settings_path(out, ""), (out / SETTINGS_FILE).read_text(encoding="utf-8"))
            Ledger(out, entries).create()


def prepare_task(settings: Settings, task: Task, progress: Progress) -> None:
    """Archive the results that `task` replaces, set damaged outputs aside, and remove its stamp."""
    out = settings.output_directory
    create_ledger(out)
    with _lock_stamps(out):
        stamp = task.read_stamp(out)
        if stamp and stamp["digest"] != task.digest and task.stage in RESULT_STAGES:
            _archive_results(out, stamp["outputs"], progress)
        if damage := task.find_damage(out):
            progress.log(f"{damage}, so this task runs again.")
        if task.stage in CACHING_STAGES:
            _set_aside_damaged_outputs(out, read_stamps(out, task.stage).values())
        elif stamp and task.stage not in SELF_REPAIRING_STAGES:
            _set_aside_damaged_outputs(out, [stamp])
        task.get_stamp_path(out).unlink(missing_ok=True)


def archive_results(out: Path, paths: Collection[Path], progress: Progress) -> None:
    """Archive the current results if `paths`, which are about to be replaced, hold unarchived ones."""
    if paths:
        with _lock_stamps(out):
            _archive_results(out, [path.relative_to(out).as_posix() for path in paths], progress)


def update_adapter_samplers(settings: Settings, model_name: str = "") -> None:
    """Copy the variant's sampler into the adapter `model_name`, or all, so `draw` samples like the report."""
    out = settings.output_directory
    requested = {model.name: model.variant for model in settings.models}
    for path in sorted(out.glob("adapters/*/adapter.json")):
        name = path.parent.name
        suffixes = (variant for variant in settings.variants if name.endswith(f"-{variant}"))
        variant = requested.get(name) or max(suffixes, key=len, default="")
        is_selected = variant and model_name in ("", name)
        if is_selected and get_ledger(out).refresh().is_recorded(path) and is_well_formed(path):
            stored, current = read_adapter_config(path.parent).variant, settings.variants[variant]
            # An adapter of another design, or for another kind of base, is stale and keeps its sampler.
            is_same_kind = (stored.sampler.solver == "native") == (current.sampler.solver == "native")
            if stored.sampler != current.sampler and stored.adapter == current.adapter and is_same_kind:
                config = json.loads(path.read_bytes())
                config["variant"]["sampler"] = asdict(current.sampler)
                write_json(path, config, version=config["version"])


def _lock_stamps(out: Path) -> AbstractContextManager[BinaryIO]:
    return lock_file(out / STAMPS_DIRECTORY / ".lock")


def _set_aside_damaged_outputs(out: Path, stamps: Iterable[Stamp]) -> None:
    for stamp in stamps:
        for path in find_damaged_outputs(out, stamp):
            ledger = get_ledger(out).refresh()
            # A later task may have rewritten the file, in which case the ledger vouches for it.
            if ledger.is_recorded(path) and not (ledger.is_unmodified(path) and is_well_formed(path)):
                ledger.set_aside(path)


def _archive_results(out: Path, replaced_names: Iterable[str], progress: Progress) -> None:
    """Hard-link all results, their stamps and their settings into a new directory of the archive."""
    stamps = {
        Task(stage, shard, "").get_stamp_path(out): stamp
        for stage in RESULT_STAGES
        for shard, stamp in read_stamps(out, stage).items()
    }
    replaced = set(replaced_names)
    affected = [
        stamp
        for path, stamp in stamps.items()
        if replaced.intersection(stamp["outputs"]) and not _is_archived(out, path)
    ]
    if not affected:
        return
    report_path = Task("report", "report", "").get_stamp_path(out)
    latest = (
        stamps[report_path] if report_path in stamps and not _is_archived(out, report_path) else affected[0]
    )
    files = {out / name for stamp in stamps.values() for name in stamp["outputs"]}
    files |= {get_settings_path(out, stamp.get("settings", "")) for stamp in stamps.values()}
    destination = out / ARCHIVE_DIRECTORY / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    with atomic_write(destination) as temporary_path:
        link_files(out, [file for file in [*files, *stamps] if file.is_file()], temporary_path)
        if (settings_path := get_settings_path(out, latest.get("settings", ""))).exists():
            shutil.copyfile(settings_path, temporary_path / SETTINGS_FILE)
    progress.log(f"The earlier images, scores and report are kept with their settings in {destination}.")


def _is_archived(out: Path, stamp_path: Path) -> bool:
    copies = (snapshot / stamp_path.relative_to(out) for snapshot in (out / ARCHIVE_DIRECTORY).glob("[0-9]*"))
    return any(copy.is_file() and copy.read_bytes() == stamp_path.read_bytes() for copy in copies)


def _refresh_modification_times(out: Path) -> None:
    """Store the new times of large, intact outputs after a copy, so that `status` stops hashing them."""
    for path in (out / STAMPS_DIRECTORY).glob("*/[!.]*.json"):
        if path.parent.name in RESULT_STAGES or not is_well_formed(path):
            continue
        stamp = read_json(path, version=VERSION)
        stored = {name: Fingerprint(*entry) for name, entry in stamp.get("fingerprints", {}).items()}
        current = {
            name: entry._replace(mtime_ns=(out / name).stat().st_mtime_ns)
            for name, entry in stored.items()
            if (out / name).is_file()
        }
        rehashed_bytes = sum(entry.size for name, entry in current.items() if entry != stored[name])
        if rehashed_bytes > MAX_REHASHED_BYTES and not find_damaged_outputs(out, stamp):
            write_json(path, stamp | {"fingerprints": current}, version=VERSION)
