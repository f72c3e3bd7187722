"""How well the detectors agree with human labels, on photos that no network was trained on.

python benchmarks/detectors.py --skylines DIR --coco DIR [--detectors skyline dinov2 paper]
"""

import argparse
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from anchorcomp.composition.types import Anchor
from anchorcomp.data.synthetic.scenes import CATEGORIES, render_scene
from anchorcomp.detectors.registry import DETECTORS, load_detector
from anchorcomp.training.detector import accuracy, patterns
from anchorcomp.training.detector.accuracy import HorizonCase
from anchorcomp.training.detector.labelled import list_labelled_photos

CLEAR = "Natural scenes with a clear skyline"
SYNTHETIC_COUNT = 60
SEED = 2**31  # training's patterns use small seeds


def build_positive_sets(photos: Sequence[tuple[str, HorizonCase]]) -> dict[str, list[HorizonCase]]:
    clear = [case for _, case in photos]
    small_crops = accuracy.generate_crops(clear, np.linspace(0.2, 0.8, 7).tolist(), crops_per_case=3)
    rng = np.random.default_rng(SEED)
    scenes = [
        render_scene(CATEGORIES[seed % len(CATEGORIES)], seed, (128, 64)) for seed in range(SYNTHETIC_COUNT)
    ]
    sets = {CLEAR: clear}
    for source in sorted({source for source, _ in photos}):
        sets[f"- from {source}"] = [case for origin, case in photos if origin == source]
    sets["2:1 crops, horizon 0.1 to 0.9"] = list(
        accuracy.generate_crops(clear, np.linspace(0.1, 0.9, 9).tolist(), crops_per_case=2)
    )
    sets["2:1 crops at 128x64, 0.2 to 0.8"] = [accuracy.downscale_case(crop, 128, 64) for crop in small_crops]
    for degradation in accuracy.DEGRADATIONS:
        sets[f"Simulated {degradation}"] = [
            accuracy.apply_degradation(case, degradation) for case in clear[::2]
        ]
    sets["Rendered scenes at 128x64"] = [
        HorizonCase(scene.image, np.nan_to_num(scene.skyline)) for scene in scenes
    ]
    sets["Two-tone images"] = [
        HorizonCase(*patterns.render_two_tone(rng, 128)) for _ in range(SYNTHETIC_COUNT)
    ]
    return sets


def render_negative_sets() -> dict[str, list[np.ndarray]]:
    rng = np.random.default_rng(SEED)
    sizes = [(64, 128, 3), (536, 1024, 3)] * (SYNTHETIC_COUNT // 2)
    return {
        "Uniform noise": [rng.integers(256, size=size, dtype=np.uint8) for size in sizes],
        "Flat colours and blends": [patterns.render_plain(rng, 256) for _ in range(SYNTHETIC_COUNT)],
        "Textures": [patterns.render_texture(rng, 256) for _ in range(SYNTHETIC_COUNT)],
    }


def print_agreement(name: str, anchors: Sequence[Anchor], cases: Sequence[HorizonCase]) -> None:
    errors = np.array(
        [accuracy.compute_error(anchor, case) for anchor, case in zip(anchors, cases, strict=True)]
    )
    missed = np.mean([anchor.horizon_conf == 0 for anchor in anchors])
    rates = f"{(errors <= 0.02).mean():8.1%}{(errors <= 0.05).mean():8.1%}{missed:8.1%}"
    print(f"{name:38}{len(cases):6}{rates}{errors.mean():8.4f}{np.median(errors):8.4f}", flush=True)


def print_by_confidence(anchors: Sequence[Anchor], cases: Sequence[HorizonCase]) -> None:
    for low, high in pairwise((0, 0.5, 0.9, 1)):
        band = [index for index, anchor in enumerate(anchors) if low < anchor.horizon_conf <= high]
        if band:
            print_agreement(
                f"- confidence {low} to {high}", [anchors[i] for i in band], [cases[i] for i in band]
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--skylines", type=Path, required=True)
    parser.add_argument("--coco", type=Path, required=True)
    parser.add_argument("--detectors", nargs="+", choices=DETECTORS, default=DETECTORS)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    args = parser.parse_args()

    held_out = [
        photo for photo in list_labelled_photos(args.skylines, args.coco) if photo.split == args.split
    ]
    photos = [(photo, accuracy.load_photo_case(photo)) for photo in held_out]
    positives = build_positive_sets(
        [(photo.source, case) for photo, case in photos if photo.is_natural and case.is_clear]
    )
    skyless = [(photo, case.rgb) for photo, case in photos if not case.skyline.any()]
    negatives = {
        "Natural scenes with no sky": [rgb for photo, rgb in skyless if photo.is_natural],
        "Other photos with no sky": [rgb for photo, rgb in skyless if not photo.is_natural],
        **render_negative_sets(),
    }
    for name in args.detectors:
        detector = load_detector(name)
        print(f"\n{name:38}{'count':>6}{'<=0.02':>8}{'<=0.05':>8}{'missed':>8}{'mean':>8}{'median':>8}")
        for title, cases in positives.items():
            anchors = [detector(case.rgb).anchor for case in cases]
            print_agreement(title, anchors, cases)
            if title == CLEAR:
                print_by_confidence(anchors, cases)
        for title, images in negatives.items():
            false_positive_count = sum(detector(rgb).anchor.horizon_conf > 0 for rgb in images)
            print(f"{title:38}{len(images):6}  a horizon reported in {false_positive_count}", flush=True)


if __name__ == "__main__":
    main()
