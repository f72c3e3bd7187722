"""`fit_adapter` runs extraction, encoding and training in this process, then measures the result."""

__lazy_modules__ = [
    "numpy",
    "anchorcomp.data.anchor_table",
    "anchorcomp.fit.extension",
    "anchorcomp.fit.sources",
    "anchorcomp.fit.summary",
    "anchorcomp.model.base",
    "anchorcomp.report.model_card",
    "anchorcomp.sampling.metadata",
    "anchorcomp.sampling.sampler",
    "anchorcomp.training.adapter",
    "anchorcomp.training.cache",
]

import gc
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from anchorcomp.cluster.environment import isolate_kernel_caches
from anchorcomp.cluster.job_spec import list_inputs
from anchorcomp.cluster.locks import acquire_lock, is_locked
from anchorcomp.cluster.runner import run_task
from anchorcomp.config.settings import Settings
from anchorcomp.data.anchor_table import read_photos
from anchorcomp.fit.extension import SourceImage, write_extended_images
from anchorcomp.fit.recipe import MODEL, create_fit_settings
from anchorcomp.fit.sources import generate_source_images, read_source_images
from anchorcomp.fit.summary import FitSummary, measure_adapter
from anchorcomp.model.base import Base
from anchorcomp.model.checkpoint import Checkpoint, compute_base_digest, fetch_base
from anchorcomp.report.model_card import write_model_card
from anchorcomp.sampling.metadata import write_image
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages.extract import plan_extraction
from anchorcomp.stages.outputs import prepare_output_directory
from anchorcomp.steering.serialization import read_adapter, write_adapter, write_adapter_file
from anchorcomp.training.adapter import select_training_offload, train_adapter
from anchorcomp.training.cache import EncodingCache, write_shard
from anchorcomp.training.runs import TrainingRun
from anchorcomp.utils.errors import require
from anchorcomp.utils.hub import to_portable_path
from anchorcomp.utils.io import atomic_write, compute_digest, read_json, write_json
from anchorcomp.utils.progress import Progress

VERSION = 1
DEFAULT_DIRECTORY = Path("runs/fit")
RECORD_FILE, SHEET_FILE = "fit.json", "samples.png"

type PathInput = str | PathLike[str]


def fit_adapter(
    pipe: Any,
    photos: PathInput | None = None,
    out: PathInput | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Fit a horizon adapter, and return its path for `attach`. The same call resumes after an interruption.

    `pipe` is a loaded pipeline, which is left unchanged, or what `--base` takes. Without `photos`, the base
    generates its own. `out` is a new directory or .safetensors file, by default under runs/fit. `settings`
    overrides the recipe by dotted key, as in `{"train.steps": 500}`.
    """
    overrides = [
        f"{key}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"
        for key, value in (settings or {}).items()
    ]
    fit = Fit(pipe, None if photos is None else Path(photos), Path(out or DEFAULT_DIRECTORY), overrides)
    if out is None:
        fit = replace(fit, destination=DEFAULT_DIRECTORY / fit.digest)
    print(fit.run_stages())
    print(f"Adapter: {fit.adapter_path}\nContact sheet: {fit.get_companion_path(SHEET_FILE)}")
    return fit.adapter_path


@dataclass(frozen=True)
class Fit:
    """One fit. Its intermediate files are in a sibling of `destination`, which is deleted at the end."""

    pipe: Any  # a pipeline, or the source of a base
    photo_directory: Path | None
    destination: Path
    overrides: Sequence[str]

    @cached_property
    def adapter_path(self) -> Path:
        return self.destination.expanduser().resolve()

    @property
    def work_directory(self) -> Path:
        return self.adapter_path.with_name(f"{self.adapter_path.name}.work")

    @property
    def is_single_file(self) -> bool:
        return self.adapter_path.suffix == ".safetensors"

    @property
    def is_in_memory(self) -> bool:
        return not isinstance(self.pipe, str | PathLike)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self.is_in_memory:
            return Checkpoint.from_pipeline(self.pipe)
        path = Path(self.pipe).expanduser()
        source = str(path.resolve() if path.exists() else self.pipe)
        fetch_base(source)
        return Checkpoint.find(source)

    @cached_property
    def settings(self) -> Settings:
        photos = self.photo_directory or self.work_directory / "generated"
        return create_fit_settings(self.checkpoint, photos, self.work_directory / "run", self.overrides)

    @cached_property
    def digest(self) -> str:
        """A digest of the base, the photos and the settings, wherever they are stored."""
        if self.photo_directory:
            photos, option = self.photo_directory.expanduser().resolve(), f"--photos {self.photo_directory}"
            require(photos.is_dir(), f"{option} is not a directory.")
            require(
                not photos.is_relative_to(self.work_directory),
                f"{option} is inside {self.work_directory}, which fit deletes. Move the photos.",
            )
            require(
                not self.adapter_path.is_relative_to(photos),
                f"{self.destination} is inside {option}. Choose an --out outside it.",
            )
        if self.is_in_memory:  # its weights may differ from its source's, as after fusing a LoRA
            weights = getattr(self.pipe, self.checkpoint.family.denoiser_name).parameters()
            base_digest = compute_digest(
                [weight.flatten()[:8].tolist() for weight in weights if not weight.is_meta]
            )
        else:
            base_digest = compute_base_digest(self.checkpoint.source)
        photos_digest = self.photo_directory and plan_extraction(self.settings).digest
        return compute_digest(base_digest, photos_digest, replace(self.settings, base="", data="", out=""))

    def get_companion_path(self, name: str) -> Path:
        """Return the path of the file `name` in the adapter's directory, or beside its single file."""
        path = self.adapter_path
        return path.with_suffix(f".{name}") if self.is_single_file else path / name

    def run_stages(self) -> FitSummary:
        """Run whatever is unfinished, write the adapter, and return its summary."""
        if summary := self._read_summary():
            return summary
        lock_path, progress = self.work_directory / "lock", Progress("fit", interval_seconds=3)
        require(
            not is_locked(lock_path), f"Another process is fitting {self.destination}. Wait for it to end."
        )
        self._prepare_work_directory()
        with acquire_lock(lock_path), isolate_kernel_caches():
            settings = self.settings
            sources = self._read_photos() if self.photo_directory else []
            progress.log(f"Loading {self.checkpoint.source or 'the pipeline'}, with preset={settings.preset}")
            offload = select_training_offload(settings)
            base = (
                Base.from_pipeline(self.pipe)
                if self.is_in_memory
                else Base(
                    self.checkpoint,
                    offload=offload,
                    quantization=settings.quantization,
                    vae_precision=settings.vae_precision,
                )
            )
            if not sources:
                sources = self._check_sources(generate_source_images(settings, base, progress))
                gc.collect()  # reference cycles can keep a stage's denoiser on the device
            directory = self._train_adapter(base, sources, progress)
            gc.collect()
            sampler = Sampler.load(base, directory, precision=settings.train.precision)
            summary, sheet = measure_adapter(settings, sampler, progress)
            self._write_result(directory, summary, sheet)
        shutil.rmtree(self.work_directory)
        return summary

    def _read_summary(self) -> FitSummary | None:
        """Return the summary if this fit has finished. Raise UserError if something else is in its way."""
        digest, path, record_path = self.digest, self.adapter_path, self.get_companion_path(RECORD_FILE)
        record = read_json(record_path, version=VERSION) if record_path.is_file() else {}
        is_free = not path.exists() or (not self.is_single_file and path.is_dir() and not any(path.iterdir()))
        if not is_free and record.get("digest") == digest:
            return FitSummary(**record["summary"])
        require(
            is_free,
            f"{self.destination} exists, and is not the result of this fit. Choose another --out.",
        )
        return None

    def _prepare_work_directory(self) -> None:
        """Create the work directory, after deleting that of an unfinished fit with another digest."""
        directory, record_path = self.work_directory, self.work_directory / RECORD_FILE
        if directory.exists():
            require(
                record_path.is_file(),
                f"{directory} was not written by fit. Move it, or choose another --out.",
            )
            if read_json(record_path, version=VERSION).get("digest") != self.digest:
                shutil.rmtree(directory)
        write_json(record_path, {"digest": self.digest}, version=VERSION)

    def _read_photos(self) -> list[SourceImage]:
        """Extract and return the photos. None is held out, since the test uses generated images."""
        settings = self.settings
        steps = plan_extraction(settings).steps
        prepare_output_directory(settings)
        for step in steps:
            for task in step.tasks:
                run_task(settings, task, list_inputs(step))
        return self._check_sources(read_source_images(settings, read_photos(settings.output_directory)))

    def _check_sources(self, sources: list[SourceImage]) -> list[SourceImage]:
        """Return `sources`. Raise UserError unless one has a clear horizon."""
        origin, advice = (
            (f"in --photos {self.photo_directory}", "Add photos with sky above their whole width")
            if self.photo_directory
            else (
                f"from base={self.settings.base}",
                "Give --photos, or generate.prompts=FILE with landscape prompts that this base knows",
            )
        )
        require(
            any(source.has_clear_horizon(self._min_confidence) for source in sources),
            f"None of {len(sources)} images {origin} shows a clear horizon. {advice}.",
        )
        return sources

    @property
    def _min_confidence(self) -> float:
        return self.settings.variants[MODEL.variant].recipe.min_confidence

    def _train_adapter(self, base: Base, sources: Sequence[SourceImage], progress: Progress) -> Path:
        settings = self.settings
        cache_path = settings.output_directory / "cache" / "00000.safetensors"
        run = TrainingRun.from_settings(
            settings, MODEL.name, self.digest, settings.get_adapter_directory(MODEL)
        )

        def train_model() -> None:
            directory = self.work_directory / "extended"
            photos = write_extended_images(sources, directory, settings.train.height, self._min_confidence)
            write_shard(cache_path, photos, directory, base, settings.train, progress)
            train_adapter(
                settings, MODEL, EncodingCache([cache_path]), run, progress, base=base, photos=photos
            )

        run.complete(train_model, progress)
        return run.install_directory

    def _write_result(self, source: Path, summary: FitSummary, sheet: np.ndarray) -> None:
        """Write the adapter in `source` and its companion files. The adapter appears last, or with them."""
        path = self.adapter_path
        config, weights = read_adapter(source)
        config = replace(
            config,
            base=to_portable_path(self.checkpoint.source, path.parent if self.is_single_file else path),
        )
        with atomic_write(path) as temporary_path:
            staged = self if self.is_single_file else replace(self, destination=temporary_path)
            record = {"digest": self.digest, "summary": asdict(summary)}
            write_json(staged.get_companion_path(RECORD_FILE), record, version=VERSION)
            write_image(staged.get_companion_path(SHEET_FILE), sheet, {})
            if self.is_single_file:
                write_adapter_file(temporary_path, config, weights)
            else:
                write_adapter(temporary_path, config, weights)
                shutil.copy(source / "validation.csv", temporary_path)
        if not self.is_single_file:
            write_model_card(path)
