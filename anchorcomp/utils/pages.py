"""Self-contained HTML pages: templates that escape their values, and images embedded as data URIs."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from anchorcomp.utils.io import write_text


def write_page(path: Path, package: str, template: str, /, **values: Any) -> None:
    """Render `template`, from the `templates` directory of `package`, with `values` to `path`."""
    environment = Environment(
        loader=PackageLoader(package),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_text(path, environment.get_template(template).render(values))


def encode_data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_image_uri(rgb: np.ndarray, max_side: int | None = None) -> str:
    """Encode uint8 [H, W, 3] as a JPEG for `<img src>`, downscaled to fit `max_side`."""
    image = Image.fromarray(rgb)
    if max_side:
        image.thumbnail((max_side, max_side))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88, subsampling=0)
    return encode_data_uri(encoded.getvalue(), "image/jpeg")
