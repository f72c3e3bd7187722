import json

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from anchorcomp.composition.types import Anchor, Composition
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.sampling.metadata import GenerationRequest, ImageMetadata, read_metadata, write_image
from anchorcomp.utils.errors import UserError

RGB = np.zeros((8, 8, 3), np.uint8)
VERSION_1_IMAGE = {"prompt": "ocean", "seed": 1, "width": 64, "height": 32, "sampler": {"steps": 2}}
VERSION_1_IMAGE |= {"base": "small", "adapter": "adapters/mixed-placed", "digest": "0"}


def write_version_1(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    chunks = PngInfo()
    chunks.add_text("anchorcomp", json.dumps({"version": 1, **record}))
    Image.fromarray(RGB).save(path, pnginfo=chunks)


def test_record_has_no_absolute_path_and_round_trips(tmp_path):
    composition, path = Composition(Anchor(0.3, 1, 0, 0)), tmp_path / "images/image.png"
    request = GenerationRequest(
        prompt="ocean", seed=1, composition=composition, sampler=SamplerSettings(steps=2), width=64, height=32
    )
    metadata = ImageMetadata(request=request, base=str(tmp_path / "base"), adapter="ansel/thirds")
    write_image(path, RGB, metadata.to_record(path.parent))
    parsed = ImageMetadata.from_record(read_metadata(path))
    assert (parsed.base, parsed.adapter) == ("../base", "ansel/thirds")
    assert (parsed.request.composition.anchor, parsed.request.sampler) == (
        composition.anchor,
        request.sampler,
    )


def test_version_1_paths_of_the_generate_stage_become_relative_to_the_image(tmp_path):
    path = tmp_path / "pictures/mixed-placed/sweep/1.png"
    write_version_1(path, VERSION_1_IMAGE)
    metadata = ImageMetadata.from_record(read_metadata(path))
    assert (metadata.base, metadata.adapter) == ("../../../base", "../../../adapters/mixed-placed")


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (VERSION_1_IMAGE, "image"),
        ({"pictures": [VERSION_1_IMAGE], "labels": ["first"]}, "sheet"),
        ({"source": "photos", "seed": 1}, "other"),
    ],
)
def test_version_1_record_gets_its_kind(tmp_path, record, kind):
    write_version_1(tmp_path / "image.png", record)
    assert read_metadata(tmp_path / "image.png")["kind"] == kind


def test_newer_version_is_rejected_by_name(tmp_path):
    write_image(tmp_path / "image.png", RGB, {"version": 4})
    with pytest.raises(UserError, match=r"image\.png has a record of version 4"):
        read_metadata(tmp_path / "image.png")


def test_version_2_record_is_read_with_a_level_camera_and_no_further_inputs(tmp_path):
    record = VERSION_1_IMAGE | {"version": 2, "kind": "image", "margin": False, "top": None, "refiner": None}
    write_image(
        tmp_path / "image.png", RGB, record | {"anchor_strength": 1, "lora_strength": 1, "base_digest": None}
    )
    metadata = ImageMetadata.from_record(read_metadata(tmp_path / "image.png"))
    request = metadata.request
    assert (request.composition.tilt, request.scheduler, request.image, metadata.loras) == (0, None, None, [])
