"""Reconstructs the ledger of an output directory that has none, such as one from release 0.1 or 0.2."""

import json
import re
from pathlib import Path
from typing import Any

from anchorcomp.config.loader import SETTINGS_FILE
from anchorcomp.stages.task import STAMPS_DIRECTORY
from anchorcomp.utils.fingerprint import Fingerprint
from anchorcomp.utils.io import list_files
from anchorcomp.utils.ledger import RECORDED_NAMES

# Matches no content, so the file is set aside if an output needs its path, and never deleted.
_UNVERIFIED = Fingerprint(-1, 0, "")
# Files that users edit, and report files, which only their stamp distinguishes from the user's.
_EDITABLE_FILES = re.compile(r"anchors\.csv|.*/README\.md")
_REPORT_FILES = r"report/(tables|figures)/[^/]+"

_RUN = r"training/[^/]+-[0-9a-f]{16}"
_RESULT = r"training/[^/]+/(result(-[0-9a-f]{8})?|backup)"
_CHECKPOINT = (
    rf"{_RUN}/(run\.json|checkpoints/(\w+/)?step-\d{{9}}/"
    r"(checkpoint\.json|weights\.safetensors|optimizer\.pt|zero_to_fp32\.py|zero2/\w+\.pt))"
)
_RUN_FILES = r"run\.(txt|json)"
_BASE_FILES = (
    r"model_index\.json|(unet|vae|text_encoder)/(config\.json|(diffusion_pytorch_)?model\.safetensors)"
    r"|transformer/(config\.json|diffusion_pytorch_model\.safetensors)"
    r"|scheduler/scheduler_config\.json|tokenizer/chat_template\.jinja"
    r"|tokenizer/(merges\.txt|(vocab|tokenizer|tokenizer_config|special_tokens_map)\.json)"
)
_SCORES = r"scores/[^/]+\.(json|npy)"
# What each stage writes besides the outputs in its stamps, or has written when it is killed.
_STAGE_FILES = {
    "render": r"scenes/(\.rendered|(captions|\.subjects)\.csv|\.masks/labels\.txt|.+/\d{6}\.png)",
    "extract": r"extract/\d{3}-of-\d{3}\.jsonl",
    "anchors": (
        r"(anchors|skipped)\.csv|audit\.html|requests/[^/]+/[^/]+\.png"
        r"|extract/((edition|corrections)\.json|inventory\.jsonl|baseline\.csv)"
    ),
    "annotate": (
        r"annotations\.html|annotations/(record\.json|photos\.csv|layouts\.bin|left_out\.csv)"
        r"|subjects/[\dof-]+\.json"
    ),
    "base": rf"{_CHECKPOINT}|(base|{_RESULT})/({_RUN_FILES}|{_BASE_FILES})",
    "encode": r"cache/[0-9a-f]{16}/\d{5}\.safetensors",
    "segmenter": rf"{_CHECKPOINT}|(segmenter|{_RESULT})/({_RUN_FILES}|segmenter\.(json|safetensors))",
    "train": (
        rf"{_CHECKPOINT}|{_RUN}/validation/(protocol\.json|\d{{7}}/(readings\.json|weights\.safetensors"
        rf"|[\d.-]+\.png))|(adapters/[^/]+|{_RESULT})/({_RUN_FILES}|README\.md|validation\.csv"
        r"|adapter\.(json|safetensors))"
    ),
    "export": r"adapters/[^/]+/README\.md",
    "refine_train": rf"{_CHECKPOINT}|(adapters/[^/]+|{_RESULT})/({_RUN_FILES}|refiner\.(json|safetensors))",
    "generate": (
        r"pictures/[^/]+/[^/]+/\d+(-[\d.e-]+)?\.png"
        r"|study/(send/study-\w+\.html|private/\w+/(key\.json|answers/[^/]+\.json))"
    ),
    "refine_upscale": r"refined/[^/]+/(photos|generated)-\d{4}\.png",
    "evaluate": _SCORES,
    "refine_score": f"refined/{_SCORES}",
    "report": r"report/(index\.html|results\.csv|images/[^/]+-(worst|misses)\.html)",
}
# Files that identify a directory that was copied from another experiment without its stamp.
_MARKER_FILES = {"render": "scenes/.rendered", "base": "base/run.txt", "segmenter": "segmenter/run.txt"}


def infer_ledger_entries(out: Path) -> dict[str, Fingerprint]:
    """Return the files that anchorcomp wrote under `out`, keyed by relative path.

    These are the outputs in the stamps, and the files with the exact names that a stage uses if that stage
    has started in `out`. Nothing is hashed, since this runs on a login node.
    """
    is_experiment = _has_keys(_load_json(out / SETTINGS_FILE), "version", "preset", "variants")
    names, patterns = {SETTINGS_FILE} if is_experiment else set(), []
    report_has_stamp = (out / STAMPS_DIRECTORY / "report" / "report.json").exists()
    for stage, pattern in _STAGE_FILES.items():
        contents = map(_load_json, (out / STAMPS_DIRECTORY / stage).glob("*.json"))
        stamps = [content for content in contents if _has_keys(content, "version", "digest", "outputs")]
        names.update(name for stamp in stamps for name in stamp["outputs"])
        has_started = stamps or (is_experiment and any((out / "tasks" / stage).glob("*.lock")))
        if has_started or (stage in _MARKER_FILES and (out / _MARKER_FILES[stage]).exists()):
            patterns += [pattern, _REPORT_FILES] if stage == "report" and not report_has_stamp else [pattern]
    if not (names or patterns):
        return {}
    matcher, entries = re.compile("|".join(patterns)), {}
    for top_level_name in RECORDED_NAMES:
        # The user may have moved a directory to another disk and linked it.
        target = (out / top_level_name).resolve()
        for file in list_files(target):
            name = (top_level_name / file.relative_to(target)).as_posix()
            if file.is_file() and (name in names or matcher.fullmatch(name)):
                status = file.stat()
                is_uncertain = name not in names and re.fullmatch(_REPORT_FILES, name)
                is_verified = not (is_uncertain or _EDITABLE_FILES.fullmatch(name))
                entries[name] = (
                    Fingerprint(status.st_size, status.st_mtime_ns, "") if is_verified else _UNVERIFIED
                )
    return entries


def _load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _has_keys(content: Any, *keys: str) -> bool:
    return isinstance(content, dict) and content.keys() >= set(keys)
