"""Writes what `anchorcomp push` uploads: the adapter, sample images and a model card that shows them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import yaml
from PIL import Image

from anchorcomp.compose.artist import Artist
from anchorcomp.compose.orders import GenerationResult, Order
from anchorcomp.compose.parsing import NAMED_HORIZONS, NAMED_POINTS
from anchorcomp.report.model_card import FILE_NAME, INSTALL_BLOCK, UNMEASURED_SECTION, render_model_card
from anchorcomp.report.table import escape_markdown
from anchorcomp.steering.serialization import read_adapter, write_adapter
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.hub import is_local_path

UNKNOWN_LICENSE = "unknown"  # one of the hub's identifiers
_FRONT_MATTER = re.compile(r"(?:---\r?\n(.*?)\r?\n---\r?\n)?(.*)", re.DOTALL)


def generate_samples(artist: Artist, prompts: Sequence[str], count: int) -> list[GenerationResult]:
    """Generate `count` images from the seeds 0, 1, ..., with compositions that cycle for each prompt."""
    adapter, horizons, points = artist.adapter, [*NAMED_HORIZONS], [*NAMED_POINTS]
    results = []
    for index in range(count):
        point, classes = points[index % len(points)], adapter.config.classes
        parts: dict[str, Any] = {
            "horizon": horizons[index % len(horizons)],
            "subject": point,
            "layout": classes and [(classes[index % len(classes)], point)],
        }
        prompt = prompts[index // len(horizons) % len(prompts)]
        results += artist.draw(
            Order(prompt=prompt, seed=index, **{part: parts[part] for part in adapter.parts})
        )
    return results


def write_publication(
    directory: Path,
    adapter_path: Path,
    source: str,
    samples: Sequence[GenerationResult],
    license_id: str | None,
) -> str:
    """Fill `directory` for the adapter that users will load as `source`. Return its licence.

    No file names a local path: the samples have no record, and a local base becomes `./base`.
    """
    config, weights = read_adapter(adapter_path)
    write_adapter(
        directory, replace(config, base="./base") if is_local_path(config.base) else config, weights
    )
    (directory / "samples").mkdir()
    for number, sample in enumerate(samples, 1):
        Image.fromarray(sample.picture).save(directory / f"samples/{number}.png")

    front_matter, text = _read_card(adapter_path)
    license_id = front_matter["license"] = license_id or front_matter.get("license") or UNKNOWN_LICENSE
    text = re.sub(r"`ADAPTER` is [^.]*\. ", "", text)
    text = text.replace('"ADAPTER"', f'"{source}"').replace("--adapter ADAPTER", f"--adapter {source}")
    if samples and samples[0].requested_horizon is not None:
        text = text.replace(
            "\n\n".join(UNMEASURED_SECTION), f"{UNMEASURED_SECTION[0]}\n\nSee the samples below."
        )
    terms = "has no stated licence" if license_id == UNKNOWN_LICENSE else f"is licensed under `{license_id}`"
    sections = [
        f"---\n{yaml.safe_dump(front_matter, sort_keys=False, allow_unicode=True)}---",
        text.strip(),
        *(() if "pip install" in text else ("## Install", INSTALL_BLOCK)),
        *(_describe_samples(samples) if samples else ()),
        "## Licence",
        f"This adapter {terms}. The base's licence applies to its use as well.",
    ]
    (directory / FILE_NAME).write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return str(license_id)


def _read_card(adapter_path: Path) -> tuple[dict[str, Any], str]:
    """Return the front matter and text of the adapter's card, with its test results, or of a new one."""
    path = adapter_path / FILE_NAME
    try:
        card = path.read_text(encoding="utf-8-sig") if path.is_file() else render_model_card(adapter_path)
        match = _FRONT_MATTER.fullmatch(card)
        assert match is not None
        return dict(yaml.safe_load(match[1] or "") or {}), match[2]
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} must be UTF-8 text with valid YAML front matter ({error}).") from error


def _describe_samples(samples: Sequence[GenerationResult]) -> list[str]:
    rows = ["| Image | Prompt | Result |", "| --- | --- | --- |"]
    for number, sample in enumerate(samples, 1):
        prompt = escape_markdown(" ".join(sample.request.prompt.split()))
        rows.append(f"| ![Sample {number}](samples/{number}.png) | {prompt} | {sample.summary()} |")
    note = f"These are the first {len(samples)} seeds, without selection."
    if samples[0].requested_horizon is not None:
        errors = [sample.horizon_error for sample in samples if sample.measured_horizon is not None]
        note += f" The `skyline` detector finds a horizon in {len(errors)} of them"
        note += f", with a mean error of {mean(errors):.3f} of the height." if errors else "."
    return ["## Samples", "\n".join(rows), note]
