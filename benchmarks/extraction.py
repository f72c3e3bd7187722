"""Milliseconds per 1949x1024 JPEG on one core, decoding included, and a worker's memory.

python benchmarks/extraction.py PHOTO_DIRECTORY

The directory's JPEGs are first cropped and resized to the size of the paper's photos.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from anchorcomp.data.images import read_image, read_trimmed_image
from anchorcomp.detectors.registry import load_detector

SIZE = (1949, 1024)


def time_stages(name: str, path: Path) -> np.ndarray:
    """Return the CPU seconds to decode `path` without black bars, and to run the detector `name`."""
    detector = load_detector(name)
    start = time.process_time()
    rgb = read_trimmed_image(path, detector.min_side)
    decoded = time.process_time()
    detector(rgb)
    return np.diff([start, decoded, time.process_time()])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    cv2.setNumThreads(1)

    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = []
        for source in sorted(args.directory.glob("*.jpg")):
            paths.append(Path(temporary_directory, source.name))
            ImageOps.fit(Image.fromarray(read_image(source)), SIZE).save(paths[-1], quality=90)
        if not paths:
            parser.error(f"{args.directory} holds no .jpg file")
        print(f"{len(paths)} photos of {np.mean([path.stat().st_size for path in paths]) / 1000:.0f} kB")
        totals = {}
        for name in ("skyline", "paper"):
            time_stages(name, paths[0])
            times = 1000 * np.mean([time_stages(name, path) for path in paths * args.rounds], axis=0)
            totals[name] = times.sum()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(
                f"{name:8}{times.sum():5.1f} ms (decode {times[0]:.1f}, "
                f"measure {times[1]:.1f}); peak memory so far {peak:.0f} MiB"
            )
    print(f"skyline is {totals['paper'] / totals['skyline']:.1f} times as fast as paper")


if __name__ == "__main__":
    main()
