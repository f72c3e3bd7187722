"""CPU time and peak memory of reading COCO-Stuff on one core, beside the loader of pycocotools.

python -m benchmarks.coco COCO_ROOT [--images 2000 8000]

The root's train2017 is repeated under new ids up to each number of images. anchorcomp builds the
whole store. pycocotools loads both files and decodes every mask, but neither combines nor stores them.
"""

# Lazy, so that each measured process imports only what it uses.
__lazy_modules__ = [
    "numpy",
    "anchorcomp.composition.types",
    "anchorcomp.data.anchor_table",
    "anchorcomp.config.loader",
    "anchorcomp.data.annotations.build",
    "anchorcomp.data.annotations.discovery",
    "anchorcomp.utils.progress",
    "pycocotools.coco",
]

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO

from anchorcomp.composition.types import Anchor
from anchorcomp.config.loader import load_settings
from anchorcomp.data.anchor_table import Photo, write_photos
from anchorcomp.data.annotations.build import build_annotation_store
from anchorcomp.data.annotations.discovery import find_sources
from anchorcomp.utils.progress import Progress

FILES = ("instances_train2017.json", "stuff_train2017.json")


def write_dataset(source: Path, scratch: Path, count: int) -> None:
    """Write a dataset of `count` images and its anchors.csv into `scratch`."""
    (photos := scratch / "data/train2017").mkdir(parents=True)
    originals = json.loads((source / "annotations" / FILES[0]).read_bytes())["images"]
    copies = list(enumerate(islice(cycle(originals), count)))
    images = [
        {**original, "id": image_id, "file_name": f"{image_id:012}.jpg", "coco_url": ""}
        for image_id, original in copies
    ]
    for image_id, original in copies:
        (photos / images[image_id]["file_name"]).symlink_to(
            source.resolve() / "train2017" / original["file_name"]
        )
    for name in FILES:
        content, entries = json.loads((source / "annotations" / name).read_bytes()), defaultdict(list)
        for entry in content["annotations"]:
            entries[entry["image_id"]].append(entry)
        repeated = (
            {**entry, "image_id": image_id}
            for image_id, original in copies
            for entry in entries[original["id"]]
        )
        annotations = [{**entry, "id": number} for number, entry in enumerate(repeated)]
        (scratch / "data" / name).write_text(
            json.dumps({**content, "images": images, "annotations": annotations})
        )
    other_columns = ("", "", "train", Anchor(0.5, 0, 0, 0), np.zeros(64, np.float32))
    rows = (
        Photo(
            f"train2017/{image['file_name']}",
            f"{image['id']:064x}",
            image["width"],
            image["height"],
            *other_columns,
        )
        for image in images
    )
    write_photos(scratch / "out", rows)


def build_store(scratch: Path) -> None:
    settings = load_settings(["condition=layout", f"data={scratch / 'data'}", f"out={scratch / 'out'}"])
    (store := scratch / "store").mkdir()
    build_annotation_store(
        settings, find_sources(settings), {}, store, 1, Progress("ours", interval_seconds=60)
    )


def decode_with_pycocotools(scratch: Path) -> None:
    with Path(os.devnull).open("w") as null_file, redirect_stdout(null_file):
        files = [COCO(scratch / "data" / name) for name in FILES]
    for file in files:
        for entry in file.anns.values():
            file.annToMask(entry)


def measure_cost(function: Callable[[Path], None], scratch: Path) -> tuple[float, float]:
    """Run `function` and return this process's CPU seconds and peak memory in MiB."""
    function(scratch)
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("root", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[2000, 8000])
    args = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        for count in args.images:
            with tempfile.TemporaryDirectory() as name:
                scratch = Path(name)
                executor.submit(write_dataset, args.root, scratch, count).result()
                for function in (build_store, decode_with_pycocotools):
                    seconds, peak = executor.submit(measure_cost, function, scratch).result()
                    print(
                        f"{count:7,} images  {function.__name__:23}  {seconds:6.1f} s  {peak:5.0f} MiB",
                        flush=True,
                    )
                store_bytes = sum(path.stat().st_size for path in scratch.glob("store/*"))
                print(f"the store has {store_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
