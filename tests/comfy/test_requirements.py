import ast
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import anchorcomp

ROOT = Path(anchorcomp.__file__).parent
COMFYUI_MODULES = {
    "comfy",
    "folder_paths",
    "nodes",
    "torch",
    "numpy",
    "scipy",
    "PIL",
    "yaml",
    "safetensors",
    "transformers",
}


def test_requirements_cover_the_imports_and_exclude_torch():
    pending, visited = ["anchorcomp.comfy.node"], set()
    while pending:
        visited.add(name := pending.pop())
        path = ROOT.parent / f"{name.replace('.', '/')}.py"
        for node in ast.parse(path.read_bytes()).body if path.is_file() else []:
            if isinstance(node, ast.Import):
                pending += {alias.name for alias in node.names} - visited
            elif isinstance(node, ast.ImportFrom):
                pending += {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)} - visited
    modules = (
        {name.partition(".")[0] for name in visited}
        - sys.stdlib_module_names
        - COMFYUI_MODULES
        - {"anchorcomp"}
    )
    distributions = packages_distributions()
    listed = set(
        re.findall(r"^[\w-]+", (ROOT / "comfy/templates/requirements.txt").read_text(), re.MULTILINE)
    )
    assert {
        module
        for module in modules
        if not listed & {name.replace("_", "-") for name in distributions[module]}
    } == set()
    assert "cv2" in modules and not any(name.startswith("torch") for name in listed)
