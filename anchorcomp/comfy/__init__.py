"""A ComfyUI node. `node` and `patching` import ComfyUI, so they load only inside it."""
