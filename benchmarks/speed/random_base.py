"""A real architecture with random weights, for checking shapes, memory and speed without a download."""

import json
import shutil
from pathlib import Path

import diffusers
import torch
import transformers

from anchorcomp.utils.device import get_default_device


def write_random_base(config_directory: Path, directory: Path, dtype: torch.dtype = torch.float32) -> None:
    """Write a complete base to `directory` from a Stable Diffusion `config_directory` without weights."""
    index = json.loads((config_directory / "model_index.json").read_bytes())
    if "safety_checker" in index:
        index |= {"safety_checker": [None, None], "feature_extractor": [None, None]}
        index["requires_safety_checker"] = False
    for source in (config_directory / "scheduler", *config_directory.glob("tokenizer*")):
        (directory / source.name).mkdir(parents=True)
        for path in source.iterdir():
            shutil.copyfile(path, directory / source.name / path.name)
    (directory / "model_index.json").write_text(json.dumps(index))
    torch.manual_seed(0)
    for source in (
        *config_directory.glob("text_encoder*"),
        config_directory / "unet",
        config_directory / "vae",
    ):
        library, class_name = index[source.name]
        with get_default_device():
            if library == "transformers":
                model = getattr(transformers, class_name)(transformers.CLIPTextConfig.from_pretrained(source))
            else:
                model_class = getattr(diffusers, class_name)
                model = model_class.from_config(model_class.load_config(source))
        torch.nn.Module.to(model, dtype)
        model.save_pretrained(directory / source.name)
