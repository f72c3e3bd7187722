"""Photos with human-labelled sky masks, and their split into train, validation and test."""

import csv
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from anchorcomp.data.images import read_image
from anchorcomp.utils.errors import UserError

_TEST_ONLY_SOURCE = "ahmad_web"  # measures generalization to a source that is absent from training
_TEST_PERCENT, _VALIDATION_PERCENT = 20, 12


@dataclass(frozen=True, slots=True)
class LabelledPhoto:
    path: Path
    mask: Path | None  # None where the image has no sky
    source: str
    is_natural: bool
    split: str

    def read_skyline(self) -> np.ndarray:
        """Return the sky's lower edge in each column of the mask, with 0 for no sky."""
        if self.mask is None:
            return np.zeros(1, np.float32)
        return compute_mask_skyline(read_image(self.mask)[..., 0] > 127)


def compute_mask_skyline(sky: np.ndarray) -> np.ndarray:
    """Return the lower edge, [W], of the part of `sky`, bool [H, W], that is connected to the top row."""
    _, regions = cv2.connectedComponents(sky.astype(np.uint8), connectivity=4)
    connected = np.isin(regions, regions[0][sky[0]])
    lower_edges = np.arange(1, len(sky) + 1, dtype=np.float32) / len(sky)
    return (connected * lower_edges[:, None]).max(0)


def assign_split(source: str, group: str) -> str:
    """Return the split of `group`, a video or a single photo, from a hash of its name."""
    percent = int(hashlib.sha256(group.encode()).hexdigest(), 16) % 100
    if source == _TEST_ONLY_SOURCE or percent < _TEST_PERCENT:
        return "test"
    return "validation" if percent < _TEST_PERCENT + _VALIDATION_PERCENT else "train"


def list_labelled_photos(skylines: Path, coco: Path) -> list[LabelledPhoto]:
    """Return the photos with sky masks, and the COCO photos in which COCO-Stuff labels no sky or fog."""
    table, annotations = skylines / "labels.csv", sorted(coco.glob("annotations/stuff_*.json"))
    if not table.is_file():
        raise UserError(
            f"{table} does not exist. Give --skylines a directory with labels.csv, images/ and sky/."
        )
    if not annotations:
        raise UserError(
            f"{coco} has no annotations/stuff_*.json. Give --coco a directory with COCO-Stuff's labels."
        )
    photos = [
        LabelledPhoto(
            path=skylines / "images" / row["file"],
            mask=(skylines / "sky" / row["file"]).with_suffix(".png"),
            source=row["source"],
            is_natural=row["natural"] == "1",
            split=assign_split(row["source"], row["sequence"] or row["file"]),
        )
        for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines())
    ]
    for file in annotations:
        directory = coco / file.stem.removeprefix("stuff_")
        photos += [
            LabelledPhoto(
                directory / name, None, "cocostuff", is_natural=False, split=assign_split("cocostuff", name)
            )
            for name in _list_skyless_files(json.loads(file.read_bytes()))
        ]
    return photos


def _list_skyless_files(stuff: dict) -> list[str]:
    sky_ids = {
        category["id"]
        for category in stuff["categories"]
        if category["name"] in ("sky-other", "clouds", "fog")
    }
    ids_with_sky = {region["image_id"] for region in stuff["annotations"] if region["category_id"] in sky_ids}
    return [image["file_name"] for image in stuff["images"] if image["id"] not in ids_with_sky]
