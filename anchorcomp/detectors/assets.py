"""Where the detectors' weights are. Importing this module loads no numerical library."""

from pathlib import Path

from anchorcomp.utils.hub import Download

_DIRECTORY = Path(__file__).parent / "weights"
PACKAGED_WEIGHTS = {"skyline": _DIRECTORY / "skyline.onnx", "dinov2": _DIRECTORY / "dinov2-head.safetensors"}
DINOV2_DOWNLOAD = Download(
    "evaluate.judge",
    "facebook/dinov2-small",
    ("config.json", "model.safetensors"),
    "evaluate.judge=skyline needs no download.",
)
