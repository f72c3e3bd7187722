"""The pretrained weights that evaluation needs. Only `fetch_weights` uses the network; none loads torch."""

__lazy_modules__ = ["anchorcomp.detectors.subject"]

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from anchorcomp.config.settings import Settings
from anchorcomp.detectors.assets import DINOV2_DOWNLOAD
from anchorcomp.detectors.subject import check_subject_detector, fetch_subject_detector
from anchorcomp.evaluation.baselines import list_baselines
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.utils.errors import UserError, require, suggest_name
from anchorcomp.utils.hub import Download

FID = "fid"
# open_clip's tag -> (the architecture with the activation that the weights were trained with, repository)
CLIP_MODELS = {
    "openai": ("ViT-B-32-quickgelu", "timm/vit_base_patch32_clip_224.openai"),
    "laion2b_s34b_b79k": ("ViT-B-32", "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"),
}
CLIP_FILE = "open_clip_model.safetensors"
PYIQA_REPOSITORY = "chaofengc/IQA-PyTorch-Weights"
# key under `evaluate` -> (the default file in PYIQA_REPOSITORY, its description)
PYIQA_FILES = {
    "niqe_weights": ("niqe_modelparameters.mat", "NIQE's parameters"),
    "fid_weights": ("pt_inception-2015-12-05-6726825d.pth", "Inception's weights"),
}

# `MetricWeights.problem` enters digests: rewording it makes stored scores stale.
_PREFETCH_ADVICE = "Run `anchorcomp prefetch` where the Hugging Face Hub can be reached."
_NO_PYIQA = "pyiqa is not installed. Its licence is non-commercial: `pip install --no-deps pyiqa` adds it."


@dataclass(frozen=True)
class MetricWeights:
    """The path of a metric's weights, or the problem that makes them unavailable."""

    label: str  # shown in the report's tables
    path: str = ""
    problem: str = ""
    architecture: str = ""

    @property
    def identity(self) -> list[str | int]:
        """Digest inputs that change when the weights are downloaded or replaced."""
        stat = Path(self.path).stat() if self.path else None
        return [self.label, self.problem, *([stat.st_size, int(stat.st_mtime)] if stat else [])]


def find_paper_weights(settings: Settings) -> dict[str, MetricWeights]:
    """Return the weights by metric name for the papers' tables that `settings` enables."""
    if settings.evaluate.mask_paper:
        return {"clip_score": _find_clip_weights(settings), FID: _find_pyiqa_weights(settings, "fid_weights")}
    if settings.generate.has_paper_tables:
        niqe_weights = _find_pyiqa_weights(settings, "niqe_weights")
        return {"clip_score": _find_clip_weights(settings), "niqe": niqe_weights}
    return {}


def check_weights(settings: Settings) -> list[str]:
    """Return a message for each model that evaluation needs and that an offline node could not load."""
    problems = [weights.problem for weights in find_paper_weights(settings).values() if weights.problem]
    checks: list[Callable[[], object]] = [model.check_weights for model in list_baselines(settings).values()]
    if settings.evaluate.judge == "dinov2":
        checks.append(partial(DINOV2_DOWNLOAD.find_directory, *DINOV2_DOWNLOAD.files))
    if detector := create_protocol(settings).detector:
        checks.append(partial(check_subject_detector, detector))
    return problems + _collect_errors(checks)


def fetch_weights(settings: Settings) -> None:
    """Try every download that evaluation needs, then raise one UserError for those that failed."""
    evaluate = settings.evaluate
    downloads = [DINOV2_DOWNLOAD] if evaluate.judge == "dinov2" else []
    if settings.generate.has_paper_tables or evaluate.mask_paper:
        if evaluate.clip_weights in CLIP_MODELS:
            downloads.append(_create_clip_download(evaluate.clip_weights))
        key = "fid_weights" if evaluate.mask_paper else "niqe_weights"
        if not getattr(evaluate, key) and find_spec("pyiqa"):
            downloads.append(_create_pyiqa_download(key))
    fetches: list[Callable[[], object]] = [
        partial(download.fetch, partial(download.find_directory, *download.files)) for download in downloads
    ]
    fetches += [model.fetch_weights for model in list_baselines(settings).values()]
    if detector := create_protocol(settings).detector:
        fetches.append(partial(fetch_subject_detector, detector))
    problems = _collect_errors(fetches)
    require(not problems, "\n".join(problems))


def _collect_errors(actions: Iterable[Callable[[], object]]) -> list[str]:
    messages = []
    for action in actions:
        try:
            action()
        except UserError as error:
            messages.append(str(error))
    return messages


def _find_clip_weights(settings: Settings) -> MetricWeights:
    source, architecture = settings.evaluate.clip_weights, settings.evaluate.clip_model
    if source in CLIP_MODELS:
        architecture, repository = CLIP_MODELS[source]
        path = _find_cached_file(_create_clip_download(source))
        problem = "" if path else f"The CLIP weights ({repository}) are not cached. {_PREFETCH_ADVICE}"
        return MetricWeights(f"{architecture}, {source}", path, problem, architecture)
    file = Path(source).expanduser()
    require(
        file.is_file(),
        f"evaluate.clip_weights={source} is not a file or a built-in name. "
        f"{suggest_name(source, CLIP_MODELS)}",
    )
    choices = ", or ".join(f"{model} for the {tag} weights" for tag, (model, _) in CLIP_MODELS.items())
    require(
        bool(architecture),
        f"evaluate.clip_weights={file} does not specify its activation. Add evaluate.clip_model={choices}.",
    )
    return MetricWeights(f"{architecture}, {file.name}", str(file), architecture=architecture)


def _find_pyiqa_weights(settings: Settings, key: str) -> MetricWeights:
    """Return the file that `evaluate.<key>` names, or pyiqa's default file if that setting is empty."""
    source = getattr(settings.evaluate, key)
    default_file, description = PYIQA_FILES[key]
    if source:
        file = Path(source).expanduser()
        require(
            file.is_file(), f"evaluate.{key}={source} is not a file. Name a {Path(default_file).suffix} file."
        )
        label, path = file.name, str(file)
    else:
        label, path = default_file, _find_cached_file(_create_pyiqa_download(key))
    if not find_spec("pyiqa"):
        return MetricWeights(label, problem=_NO_PYIQA)
    problem = "" if path else f"{description} ({label}) are not cached. {_PREFETCH_ADVICE}"
    return MetricWeights(label, path, problem)


def _create_clip_download(tag: str) -> Download:
    return Download("evaluate.clip_weights", CLIP_MODELS[tag][1], [CLIP_FILE], "It also accepts a file.")


def _create_pyiqa_download(key: str) -> Download:
    return Download(f"evaluate.{key}", PYIQA_REPOSITORY, [PYIQA_FILES[key][0]], "It also accepts a file.")


def _find_cached_file(download: Download) -> str:
    """Return the path of the one file of `download`, or an empty string if it is not cached."""
    (file,) = download.files
    try:
        return str(download.find_directory(file) / file)
    except UserError:
        return ""
