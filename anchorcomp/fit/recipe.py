"""Chooses the settings of a fit from its base. It loads no weights."""

from collections.abc import Sequence
from pathlib import Path

from anchorcomp.config.loader import CONFIGS, load_settings
from anchorcomp.config.parsing import load_yaml
from anchorcomp.config.settings import MIXED, ModelId, Settings
from anchorcomp.model.checkpoint import Checkpoint
from anchorcomp.training.runs import MANIFEST_FILE, read_record
from anchorcomp.utils.errors import UserError, require

MODEL = ModelId(MIXED, "placed")
MAX_SAMPLER_STEPS = 20  # the layout is settled long before the 50 steps that some models recommend
# The training frame in latent cells, by `has_cross_attention`: 672x384 pixels for every pretrained base.
_FRAME_CELLS = {True: (84, 48), False: (42, 24)}
# Extended images all have a distinct sky, so a small base needs less than its preset's gain and guidance.
_SMALL_BASE_SAMPLERS = {"mini": ["gain=1"], "mini-flow": ["gain=1", "anchor_guidance=2.5"]}
_RESERVED_KEYS = {"base", "data", "out", "condition", "variant", "category"}


def create_fit_settings(
    checkpoint: Checkpoint, photo_directory: Path, work_directory: Path, overrides: Sequence[str]
) -> Settings:
    """Return the preset that suits `checkpoint`, under configs/fit.yaml and the `key=value` `overrides`."""
    for key in sorted(_RESERVED_KEYS & {override.partition("=")[0] for override in overrides}):
        raise UserError(f"fit does not take {key}=. Use --base, --photos and --out, or `anchorcomp all`.")
    arguments = [
        f"config={CONFIGS / 'fit.yaml'}",
        f"base={checkpoint.source}",
        f"data={photo_directory}",
        f"out={work_directory}",
        *_list_base_arguments(checkpoint),
    ]
    requested = load_settings([*arguments, *overrides])
    require(requested.models == [MODEL], "fit trains one adapter. Run a sweep with `anchorcomp all`.")
    train, steps = requested.train, requested.variants[MODEL.variant].sampler.steps
    derived = [
        f"generate.width={train.width}",
        f"generate.height={train.height}",
        f"variants.{MODEL.variant}.sampler.steps={min(steps, MAX_SAMPLER_STEPS)}",
    ]
    settings = load_settings([*arguments, *derived, *overrides])
    for key, section in (("train", settings.train), ("generate", settings.generate)):
        checkpoint.check_size(f"{key}.width x {key}.height", section.width, section.height)
    checkpoint.family.check_variant(settings.variants[MODEL.variant], f"variants.{MODEL.variant}")
    return settings


def _list_base_arguments(checkpoint: Checkpoint) -> list[str]:
    """Return the preset and the frame of `checkpoint`, and a small base's prompts and sampler."""
    family, directory = checkpoint.family, checkpoint.directory
    if checkpoint.source and (directory / MANIFEST_FILE).exists():  # `base=small` wrote it
        stored = read_record(directory).get("settings", {})
        arguments = [f"train.{key}={stored['train'][key]}" for key in ("width", "height") if stored]
        if stored.get("scenes", {}).get("count"):
            arguments.append("generate.prompts=scenes")
        preset = "mini" if family.has_cross_attention else "mini-flow"
        arguments += [f"variants.{MODEL.variant}.sampler.{value}" for value in _SMALL_BASE_SAMPLERS[preset]]
        return [f"preset={preset}", *arguments]
    width, height = (cells * checkpoint.downscale for cells in _FRAME_CELLS[family.has_cross_attention])
    return [f"preset={_select_preset(checkpoint)}", f"train.width={width}", f"train.height={height}"]


def _select_preset(checkpoint: Checkpoint) -> str:
    """Return the preset of the hub model that `checkpoint` is named after, or else that of its family."""
    name = "/".join(Path(checkpoint.source).parts[-3:]).lower().replace("_", "-")  # a hub snapshot too
    presets = {
        load_yaml(path).get("base", "").lower().partition("/")[2]: path.stem
        for path in (CONFIGS / "presets").glob(f"{checkpoint.family.preset}*.yaml")
    }
    if matches := [model_name for model_name in presets if model_name and model_name in name]:
        return presets[max(matches, key=len)]
    is_distilled_klein = checkpoint.family.name == "flux2" and not checkpoint.family.uses_cfg
    return checkpoint.family.preset + "-distilled" * is_distilled_klein
