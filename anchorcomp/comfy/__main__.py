"""`python -m anchorcomp.comfy COMFYUI_DIRECTORY` adds the node to ComfyUI. It installs no package."""

import argparse
from pathlib import Path

from anchorcomp.utils.io import write_text

WORKFLOW_PATH = Path(__file__).with_name("templates") / "horizon.json"
_ENTRY_POINT = "from anchorcomp.comfy.node import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS\n"


def install_node(comfyui_directory: Path) -> None:
    directory = comfyui_directory / "custom_nodes/anchorcomp-node"
    write_text(directory / "__init__.py", _ENTRY_POINT)
    write_text(
        directory / "example_workflows" / WORKFLOW_PATH.name, WORKFLOW_PATH.read_text(encoding="utf-8")
    )
    (comfyui_directory / "models/anchorcomp").mkdir(parents=True, exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m anchorcomp.comfy", description="Add the node to ComfyUI.", allow_abbrev=False
    )
    parser.add_argument("directory", type=Path, metavar="COMFYUI_DIRECTORY")
    directory = parser.parse_args().directory
    if not (directory / "custom_nodes").is_dir():
        parser.error(f"{directory} has no custom_nodes directory. Name ComfyUI's root directory.")
    install_node(directory)
    print(f"Copy adapters into {directory / 'models/anchorcomp'}, and restart ComfyUI.")


if __name__ == "__main__":
    main()
