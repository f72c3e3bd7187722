"""How often `draw --exact` succeeds, as `anchorcomp measure` and a second detector measure the saved images.

python -m benchmarks.exact ADAPTER [--repeats 3] [--judge dinov2]
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import pandas as pd

from anchorcomp.compose.artist import Artist
from anchorcomp.compose.framing import EXACT_TOLERANCE
from anchorcomp.compose.orders import Order
from anchorcomp.data.measurement import measure_photo
from anchorcomp.sampling.metadata import write_image

PROMPTS = ("mountain", "desert", "ocean", "forest")
HORIZONS = (0.2, 1 / 3, 0.5, 2 / 3, 0.8)


def main() -> None:
    parser = argparse.ArgumentParser(
        allow_abbrev=False, description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("adapter")
    parser.add_argument("--repeats", type=int, default=3, help="orders for each prompt and horizon")
    parser.add_argument("--judge", dest="evaluator", default="dinov2", help="the second detector")
    args = parser.parse_args()
    artist, rows = Artist(args.adapter), []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "image.png")
        for index, (prompt, horizon, _) in enumerate(
            itertools.product(PROMPTS, HORIZONS, range(args.repeats))
        ):
            order = Order(prompt=prompt, horizon=horizon, seed=100 * index, exact=True)
            (result,) = artist.draw(order)
            write_image(path, result.picture, result.metadata.to_record(path.parent))
            first, second = (measure_photo(path, name).anchor for name in ("skyline", args.evaluator))
            rows.append({
                "exact": result.is_exact,
                "exact at the first seed": result.is_exact and result.request.seed == order.seed,
                "exact by `measure`": first[1] > 0 and abs(first[0] - horizon) <= EXACT_TOLERANCE,
                "cropped between two rows": (result.request.crop_top or 0) % 1 > 0,
                f"exact by {args.evaluator}": second[1] > 0 and abs(second[0] - horizon) <= EXACT_TOLERANCE,
                f"within 0.02 by {args.evaluator}": second[1] > 0 and abs(second[0] - horizon) <= 0.02,
            })  # fmt: skip
    print(f"Of {len(rows)} orders:\n{pd.DataFrame(rows).sum().to_string()}")


if __name__ == "__main__":
    main()
