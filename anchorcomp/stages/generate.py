"""Generates the images of every model's suites, with one task for each shard."""

__lazy_modules__ = [
    "anchorcomp.evaluation.baseline_pipelines",
    "anchorcomp.model.base",
    "anchorcomp.model.compilation",
    "anchorcomp.sampling.metadata",
    "anchorcomp.sampling.sampler",
    "anchorcomp.utils.concurrency",
    "anchorcomp.utils.hardware",
]

from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import batched
from pathlib import Path
from typing import Any

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.evaluation.baseline_pipelines import load_baseline
from anchorcomp.evaluation.baselines import CONTROLNET, list_baselines, read_palette
from anchorcomp.evaluation.external import import_images, is_adapter_directory, plan_external_shards
from anchorcomp.evaluation.protocols import EvaluationProtocol, create_protocol
from anchorcomp.evaluation.suites import EvaluationSample, Shard, split_into_shards
from anchorcomp.model.base import Base
from anchorcomp.model.compilation import compile_denoiser, share_compiled_kernels
from anchorcomp.sampling.metadata import GenerationRequest, ImageMetadata, read_metadata, write_image
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages.external_adapters import list_external_adapters
from anchorcomp.stages.extract import Extraction
from anchorcomp.stages.outputs import archive_results
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.stages.train import Training
from anchorcomp.steering.serialization import read_adapter_config
from anchorcomp.utils.concurrency import BackgroundWriter
from anchorcomp.utils.hardware import describe_hardware
from anchorcomp.utils.io import compute_digest


def plan_generation(settings: Settings, training: Training, extraction: Extraction) -> list[Step]:
    """Return one step for each model, then for each baseline, then for each external method."""
    generate, protocol = settings.generate, create_protocol(settings, extraction.present_categories)
    common_inputs = (generate.width, generate.height, *[extraction.digest] * protocol.needs_annotations)
    annotation_steps = (extraction.steps[-1],) * protocol.needs_annotations
    external_shards = plan_external_shards(protocol, common_inputs)  # first, since it checks the names

    def plan_model(model: ModelId, weights: Any, needs: tuple[Step, ...], palette: dict[str, str]) -> Step:
        source = compute_digest(weights, _get_sampler_settings(settings, model), *common_inputs)
        shards = split_into_shards(generate, model, source, protocol.list_suites(model))
        tasks = _create_tasks(replace(shard, palette=palette) for shard in shards)
        return Step(f"generate {model.name}", tasks, (*needs, *annotation_steps), gpu=True)

    steps = [
        plan_model(model, training.digests[model], training.prerequisites[model], {})
        for model in settings.models
    ]
    for baseline in list_baselines(settings).values():
        palette = read_palette(generate.controlnet_palette) if baseline.name == CONTROLNET else {}
        base_digest, needs = ("", ()) if baseline.backbone else (training.base_digest, training.base_steps)
        steps += [
            plan_model(
                ModelId(category, baseline.name), (baseline.digest, palette, base_digest), needs, palette
            )
            for category in dict.fromkeys(settings.category)
        ]
    for name, adapter in list_external_adapters(settings).items():
        config = adapter.config
        weights = (adapter.weights_digest, config.base_digest, config.variant, settings.quantization)
        steps += [
            plan_model(ModelId(category, name), weights, (), {})
            for category in dict.fromkeys(settings.category)
        ]
    for model, shards in external_shards.items():
        steps.append(Step(f"generate {model.name}", _create_tasks(shards), annotation_steps))
    return steps


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    shard = Shard.from_json(task.args)
    shard, out = replace(shard, suite=shard.suite.fill_missing_prompts()), settings.output_directory
    first_path = out / shard.get_image_path(shard.suite.list_samples(shard.start, shard.start + 1)[0])
    if not first_path.parent.is_dir():  # no other image can collide, and a sweep has many
        return [first_path]
    return [out / shard.get_image_path(sample) for sample in shard.list_samples()]


def run_generation(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    protocol = create_protocol(settings)
    shard = protocol.resolve_shard(task.args)
    paths = {
        sample: settings.output_directory / shard.get_image_path(sample) for sample in shard.list_samples()
    }
    missing = {
        sample: path
        for sample, path in paths.items()
        if read_metadata(path).get("digest") != shard.compute_image_digest(sample)
    }
    archive_results(
        settings.output_directory, [path for path in missing.values() if path.exists()], context.progress
    )
    external_directory = settings.evaluate.external.get(shard.model.variant)
    if external_directory and not is_adapter_directory(external_directory):
        import_images(settings, shard, missing, context.progress)
    elif missing:
        with share_compiled_kernels(settings, task.stage, shard.model.variant), BackgroundWriter() as writer:
            _generate_images(protocol, shard, missing, context, writer)
    return list(paths.values())


def _create_tasks(shards: Iterable[Shard]) -> tuple[Task, ...]:
    return tuple(Task("generate", shard.name, compute_digest(shard), asdict(shard)) for shard in shards)


def _generate_images(
    protocol: EvaluationProtocol,
    shard: Shard,
    missing: dict[EvaluationSample, Path],
    context: TaskContext,
    writer: BackgroundWriter,
) -> None:
    """Write the `missing` images. Whole batches are generated, since rounding depends on the batch."""
    generate, sampler_settings = (
        protocol.settings.generate,
        _get_sampler_settings(protocol.settings, shard.model),
    )
    sampler, weight_sources = _load_sampler(protocol, shard)
    hardware = describe_hardware()
    written_count = 0
    context.progress("images", written_count, len(missing))
    for batch in batched(shard.list_samples(), generate.batch):
        if missing.keys().isdisjoint(batch):
            continue
        compositions = [protocol.create_composition(sampler, sample) for sample in batch]
        images = sampler.generate_images(
            [sample.prompt for sample in batch],
            [sample.seed for sample in batch],
            compositions,
            width=generate.width,
            height=generate.height,
            settings=sampler_settings,
        )
        files = []
        for sample, composition, image in zip(batch, compositions, images, strict=True):
            if sample in missing:
                request = GenerationRequest(
                    prompt=sample.prompt,
                    seed=sample.seed,
                    composition=composition,
                    sampler=sampler_settings,
                    width=generate.width,
                    height=generate.height,
                )
                annotations = {"hardware": hardware, "digest": shard.compute_image_digest(sample)}
                annotations |= {"photo": sample.photo} if sample.photo else {}
                metadata = ImageMetadata(request=request, annotations=annotations, **weight_sources)
                files.append((missing[sample], image, metadata.to_record(missing[sample].parent)))
        writer.submit_write(_write_images, files)
        written_count += len(files)
        context.progress("images", written_count, len(missing))


def _write_images(files: Iterable[tuple[Path, Any, dict[str, Any]]]) -> None:
    for path, image, record in files:
        write_image(path, image, record)


def _load_sampler(protocol: EvaluationProtocol, shard: Shard) -> tuple[Any, dict[str, Any]]:
    """Return the sampler of the shard's model, and the fields of `ImageMetadata` that name its weights."""
    settings, model = protocol.settings, shard.model
    if baseline := list_baselines(settings).get(model.variant):
        sampler: Any = load_baseline(
            baseline, settings.base_source, protocol.annotations.classes, shard.palette
        )
        return sampler, {
            "base": baseline.backbone or settings.base_source,
            "baselines": {baseline.name: baseline.source},
        }
    adapter: Path | None
    if model.variant in settings.evaluate.external:
        external = list_external_adapters(settings)[model.variant]
        adapter, base_source = external.directory, external.base_source
    else:
        is_trained, base_source = settings.variants[model.variant].is_trained, settings.base_source
        adapter = settings.get_adapter_directory(model) if is_trained else None
    base = Base(
        base_source,
        offload=settings.offload,
        quantization=settings.quantization,
        vae_precision=settings.vae_precision,
    )
    sampler = Sampler.load(base, adapter)
    if settings.compile != "none":
        image_step_count = len(shard.list_samples()) * _get_sampler_settings(settings, model).steps
        compile_denoiser(sampler.model.denoiser, settings.compile, image_step_count)
    return sampler, {"base": base_source, "adapter": adapter and str(adapter)}


def _get_sampler_settings(settings: Settings, model: ModelId) -> SamplerSettings:
    """An external adapter has its own. ControlNet and GLIGEN use that of the variant `baseline`."""
    if directory := settings.evaluate.external.get(model.variant):
        return read_adapter_config(Path(directory)).variant.sampler
    return settings.variants.get(model.variant, settings.variants["baseline"]).sampler
