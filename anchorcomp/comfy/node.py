"""The node takes a model, and returns a clone of it that follows a composition."""

from pathlib import Path
from typing import Any

import folder_paths
import numpy as np
import torch
from nodes import PreviewImage
from torch import Tensor

from anchorcomp.comfy.inputs import (
    build_compositions,
    list_adapters,
    read_layouts,
    read_references,
    read_subjects,
)
from anchorcomp.comfy.patching import patch_model
from anchorcomp.compose.loading import load_adapter
from anchorcomp.composition.types import MAX_TILT
from anchorcomp.data.images import PNG_METADATA_KEY
from anchorcomp.sampling.metadata import VERSION, RecordKind, check_ranges
from anchorcomp.utils.errors import require

MODEL_TYPE = "anchorcomp"  # the name of our directory among ComfyUI's model directories
folder_paths.add_model_folder_path(MODEL_TYPE, str(Path(folder_paths.models_dir, MODEL_TYPE)))


def _define_float(
    default: float, maximum: float, step: float, tooltip: str, minimum: float = 0.0
) -> tuple[str, dict[str, Any]]:
    return "FLOAT", {"default": default, "min": minimum, "max": maximum, "step": step, "tooltip": tooltip}


def _list_adapters() -> dict[str, Path]:
    return list_adapters(map(Path, folder_paths.get_folder_paths(MODEL_TYPE)))


class ComposeNode:
    CATEGORY = "anchorcomp"
    DESCRIPTION = "Places a horizon, skyline, subject or layout, with an adapter from models/anchorcomp."
    FUNCTION = "apply_adapter"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "model": ("MODEL",),
                "adapter": (list(_list_adapters()), {"tooltip": "A file or directory in models/anchorcomp."}),
                "horizon": _define_float(
                    0.333, 0.999, 0.001, "Down from the top edge. 0 leaves it to the model."
                ),
                "strength": _define_float(1.0, 10.0, 0.05, "Of the composition. 1 is as trained."),
                "lora_strength": _define_float(1.0, 10.0, 0.05, "Of the adapter's LoRA. 1 is as trained."),
                "anchor_guidance": _define_float(
                    0.0, 50.0, 0.1, "Like cfg, for the composition. 0 uses the adapter's value."
                ),
            },
            "optional": {
                "reference": ("IMAGE", {"tooltip": "Photos whose horizon and skyline replace `horizon`."}),
                "subject_image": (
                    "IMAGE",
                    {"tooltip": "The subject, white on black. It replaces `subject`."},
                ),
                "layout": ("IMAGE", {"tooltip": "Regions in flat colours, one for each class."}),
                "subject": (
                    "STRING",
                    {"default": "", "tooltip": "upper-right, or x,y, or x,y,width,height."},
                ),
                "legend": (
                    "STRING",
                    {"default": "", "multiline": True, "placeholder": "legend: #87ceeb sky"},
                ),
                # Saved workflows list their values by position, so new inputs go last.
                "tilt": _define_float(
                    0.0, MAX_TILT, 0.1, "Degrees, positive where the right end is lower.", -MAX_TILT
                ),
                "skyline": (
                    "STRING",
                    {"default": "", "tooltip": "Heights such as 0.6,0.3,0.55. They replace `horizon`."},
                ),
            },
        }

    @classmethod
    def IS_CHANGED(cls, adapter: str = "", **inputs: Any) -> str:
        """Return a value that changes, and so reruns the node, when the files of `adapter` are replaced."""
        if not (path := _list_adapters().get(adapter)):
            return ""
        return str([file.stat().st_mtime_ns for file in (path, *sorted(path.glob("adapter.*")))])

    def apply_adapter(
        self,
        model: Any,
        adapter: str,
        horizon: float,
        strength: float,
        lora_strength: float,
        anchor_guidance: float,
        reference: Tensor | None = None,
        subject_image: Tensor | None = None,
        layout: Tensor | None = None,
        subject: str = "",
        legend: str = "",
        tilt: float = 0.0,
        skyline: str = "",
    ) -> dict[str, Any]:
        paths = _list_adapters()
        require(adapter in paths, f"models/{MODEL_TYPE} has no adapter named {adapter}. Copy it there.")
        check_ranges(anchor_strength=strength, lora_strength=lora_strength, anchor_guidance=anchor_guidance)
        loaded_adapter, references = load_adapter(paths[adapter]), read_references(reference)
        subjects, layouts = read_subjects(subject_image), read_layouts(layout, legend, loaded_adapter)
        compositions = build_compositions(
            loaded_adapter, horizon, subject, references, subjects, layouts, tilt=tilt, skyline=skyline
        )
        patched = patch_model(
            model, loaded_adapter, compositions, strength, lora_strength, anchor_guidance or None
        )
        if not references:
            return {"ui": {"images": []}, "result": (patched,)}
        previews = torch.from_numpy(np.stack([entry.render_preview() for entry in references])) / 255
        chunks = {PNG_METADATA_KEY: {"version": VERSION, "kind": RecordKind.OTHER}}
        return PreviewImage().save_images(previews, extra_pnginfo=chunks) | {"result": (patched,)}


NODE_CLASS_MAPPINGS = {"AnchorcompCompose": ComposeNode}
NODE_DISPLAY_NAME_MAPPINGS = {"AnchorcompCompose": "Compose (anchorcomp)"}
