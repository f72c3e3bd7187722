"""The real ComfyUI. COMFYUI_DIR names its directory, and its requirements must be importable."""

import asyncio
import os
import shutil
import sys

import pytest
import torch

from anchorcomp.comfy.__main__ import install_node


@pytest.fixture(scope="session")
def comfy_directory(tmp_path_factory):
    """ComfyUI's base directory, for models, custom nodes and outputs. COMFYUI_DIR is not modified."""
    if not os.environ.get("COMFYUI_DIR"):
        pytest.skip("needs COMFYUI_DIR to name a ComfyUI directory")
    directory = tmp_path_factory.mktemp("comfyui")
    yield directory
    shutil.rmtree(directory)  # up to 8 GB


@pytest.fixture(scope="session")
def comfy(comfy_directory):
    """ComfyUI's `comfy` package, with the node installed and loaded as at a start."""
    install_node(comfy_directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(os.environ["COMFYUI_DIR"])
        patch.setattr(sys, "argv", ["main.py", "--cpu", "--base-directory", str(comfy_directory)])
        import comfy.options

        comfy.options.enable_args_parsing()
        import nodes

        asyncio.run(nodes.init_external_custom_nodes())
        yield comfy


@pytest.fixture(scope="session")
def apply_node(comfy):
    """Run the node on a model, and return its clone."""
    import nodes

    defaults = {
        "adapter": "mixed-placed",
        "horizon": 0.3,
        "strength": 1,
        "lora_strength": 1,
        "anchor_guidance": 0,
    }

    @torch.inference_mode()
    def apply_inputs(model, **inputs):
        node = nodes.NODE_CLASS_MAPPINGS["AnchorcompCompose"]()
        return node.apply_adapter(model, **defaults | inputs)["result"][0]

    return apply_inputs
