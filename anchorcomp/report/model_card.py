"""An adapter's README.md, in the hub's format, with its measured control."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import yaml

from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import Settings
from anchorcomp.data.cells import unescape_cell
from anchorcomp.evaluation import statistics
from anchorcomp.evaluation.metrics import horizon
from anchorcomp.evaluation.metrics.subject import compute_centre_errors
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.model.families import get_family_title
from anchorcomp.report.provenance import read_validation
from anchorcomp.report.table import escape_markdown
from anchorcomp.steering.serialization import AdapterConfig, read_adapter_config
from anchorcomp.utils.hub import is_local_path
from anchorcomp.utils.io import write_text

FILE_NAME = "README.md"
INSTALL_BLOCK = "anchorcomp is not on PyPI. In a copy of its source code, run:\n\n```\npip install .\n```"
UNMEASURED_SECTION = ("## Measured control", "It has not been measured.")
_MAX_LISTED_CLASSES = 200


@dataclass(frozen=True, eq=False)
class EvaluationRows:
    rows: pd.DataFrame  # the adapter's, in the main suite of results.csv
    evaluator: str  # the detector that measured their horizons


def write_model_cards(settings: Settings) -> None:
    """Write the card of each of the experiment's adapters, with its results from results.csv."""
    path = settings.output_directory / "report" / "results.csv"
    rows = pd.read_csv(path, converters={"category": unescape_cell, "variant": unescape_cell})
    rows = rows[rows["suite"] == create_protocol(settings).main_suite]
    for model in settings.models:
        if settings.variants[model.variant].is_trained:
            model_rows = rows[(rows["category"] == model.category) & (rows["variant"] == model.variant)]
            write_model_card(
                settings.get_adapter_directory(model), EvaluationRows(model_rows, settings.evaluate.judge)
            )


def write_model_card(directory: Path, evaluation: EvaluationRows | None = None) -> Path:
    write_text(directory / FILE_NAME, render_model_card(directory, evaluation))
    return directory / FILE_NAME


def render_model_card(path: Path, evaluation: EvaluationRows | None = None) -> str:
    """Return the card of the adapter in the directory or file `path`."""
    config = read_adapter_config(path)
    is_on_hub = bool(config.base) and not is_local_path(config.base)
    front_matter = {
        "library_name": "anchorcomp",
        "pipeline_tag": "text-to-image",
        **({"base_model": config.base, "base_model_relation": "adapter"} if is_on_hub else {}),
        "tags": ["diffusers", "composition-control", config.condition],
        "inference": False,
    }
    digest = f" (digest `{config.base_digest}`)" * bool(config.base_digest)
    base = f"`{config.base}`" if is_on_hub else f"a local base{digest}, which must be shared with it"
    purpose = (
        f"places {get_condition(config.condition).summary} as requested"
        if config.variant.is_conditioned
        else "is a LoRA alone, and takes no composition"
    )
    sections = [
        f"---\n{yaml.safe_dump(front_matter, sort_keys=False)}---",
        f"# {escape_markdown(path.name.removesuffix('.safetensors'))}",
        f"This anchorcomp adapter {purpose}. It is for pipelines of the {get_family_title(config.family)} "
        f"family, and was trained on {base}. Training took {config.photos:,} photos at "
        f"{config.width}x{config.height} for {config.steps:,} steps; these weights are from "
        f"step {config.step:,}.",
        *_describe_usage(config, config.base if is_on_hub else "BASE_DIRECTORY"),
        *_describe_control(path, config, evaluation),
        *_describe_limits(config),
    ]
    return "\n\n".join(sections) + "\n"


def _describe_usage(config: AdapterConfig, base: str) -> list[str]:
    requested = get_condition(config.condition).example_request if config.variant.is_conditioned else {}
    keywords = "".join(f', {part}="{value}"' for part, value in requested.items())
    options = "".join(f" --{part} {value}" for part, value in requested.items())
    sampler, classes = config.variant.sampler, config.classes[:_MAX_LISTED_CLASSES]
    spacing = "" if sampler.solver == "native" else f" with {sampler.spacing} spacing"
    class_list = ", ".join(map(escape_markdown, classes)) + ", ..." * (classes != config.classes)
    return [
        "## Use",
        INSTALL_BLOCK,
        "```python\n"
        "import anchorcomp\n"
        "from diffusers import DiffusionPipeline\n\n"
        f'pipe = DiffusionPipeline.from_pretrained("{base}")\n'
        'anchorcomp.attach(pipe, "ADAPTER", recommended=True)\n'
        f'pipe(prompt="a mountain lake"{keywords}).images[0].save("image.png")\n'
        "```",
        f'```\nanchorcomp draw "a mountain lake" --adapter ADAPTER{options}\n```',
        f"`ADAPTER` is this adapter's file, directory or hub name. `recommended=True` samples as the "
        f"figures below were made: `{sampler.solver}`{spacing}, {sampler.steps} steps and guidance "
        f"{sampler.text_guidance:g}.",
        *([f"Classes: {class_list}."] if classes and requested else []),
    ]


def _describe_control(directory: Path, config: AdapterConfig, evaluation: EvaluationRows | None) -> list[str]:
    columns, notes = {}, []
    if evaluation and len(evaluation.rows):
        columns["Test"] = _compute_metrics(evaluation.rows)
        evaluator_note = f", with horizons measured by the `{evaluation.evaluator}` detector"
        evaluator_note *= get_condition(config.condition).uses_horizon
        notes.append(f"Test: the report's images, from seeds that training never used{evaluator_note}.")
    if (directory / "validation.csv").is_file():
        rows = read_validation(directory)
        rows = rows[rows["step"] == config.step]
        columns["Validation"] = _compute_metrics(rows.assign(series=rows["seed"]))
        bias_note = " They selected these weights, so they are optimistic." * (config.keep == "best")
        notes.append(f"Validation: images generated during training.{bias_note}")
    if not columns:
        return list(UNMEASURED_SECTION)
    names = dict.fromkeys(name for column in columns.values() for name in column)
    table = [
        ["", *columns],
        ["---"] * (1 + len(columns)),
        *([name, *(column.get(name, "n/a") for column in columns.values())] for name in names),
    ]
    notes.append("Lengths are fractions of the frame, and brackets hold 95% intervals over seeds.")
    return [
        "## Measured control",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
        " ".join(notes),
    ]


def _compute_metrics(rows: pd.DataFrame) -> dict[str, str]:
    metrics = {"Images": f"{len(rows):,}"}
    if len(requested := rows[rows["target_y"].notna()]):
        detected = requested[horizon.get_detection_mask(requested)]
        metrics[f"Horizon error, a miss counting {horizon.MISSED_ERROR}"] = _format_mean(
            requested, horizon.compute_errors(requested)
        )
        metrics["Horizon error where one is found"] = _format_mean(detected, horizon.compute_errors(detected))
        metrics["No horizon found"] = f"{1 - len(detected) / len(requested):.0%}"
    if "target_subject_x" in rows:
        metrics["Subject's centre error"] = _format_mean(rows, compute_centre_errors(rows))
    if "iou" in rows:
        metrics["IoU with the layout, by a segmenter"] = _format_mean(rows, rows["iou"])
    return metrics


def _format_mean(rows: pd.DataFrame, values: pd.Series) -> str:
    is_defined = values.notna()
    if not is_defined.any():
        return "n/a"
    estimate = statistics.estimate_mean(values[is_defined], rows["series"][is_defined])
    interval = " [{:.3f}, {:.3f}]".format(*estimate.interval) if estimate.interval else ""
    return f"{estimate.value:.3f}{interval}"


def _describe_limits(config: AdapterConfig) -> list[str]:
    limits = [
        "Use it through anchorcomp: a LoRA loader cannot steer with this file.",
        "The figures hold for this base, these sampling settings and prompts like its captions. "
        "Other schedulers, sizes, LoRAs and fine-tunes of the base were not measured.",
        "It takes on the look of its training photos. Their terms and the base's licence apply to it.",
    ]
    if get_condition(config.condition).uses_horizon:
        limits.insert(1, "The horizon is the median height of the sky's lower edge: an image needs sky.")
    return ["## Limits", "\n".join(f"- {limit}" for limit in limits)]
