"""The 90:10 split. A photo's content determines its split, and near-duplicates take that of the largest."""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

from itertools import combinations

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

VALIDATION_FRACTION = 0.1
_MAX_HAMMING_DISTANCE = 6  # of 64 bits, so that at least two of the 8 bytes are equal


def compute_perceptual_hash(rgb: np.ndarray) -> int:
    """Return 64 bits from the lowest DCT frequencies of `rgb`, which resizing and re-encoding preserve."""
    grey = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (32, 32), interpolation=cv2.INTER_AREA)
    coefficients = cv2.dct(grey.astype(np.float32))[:8, :8]
    # The margin of 1 keeps noise from deciding the bits of coefficients near zero, as in an empty sea.
    return int.from_bytes(np.packbits(coefficients > np.median(coefficients) + 1).tobytes())


def compute_split_value(sha: str) -> float:
    """Map `sha` uniformly to [0, 1)."""
    return int(sha[:12], 16) / 16**12


def assign_splits(
    hashes: np.ndarray, pixel_counts: np.ndarray, split_values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two boolean arrays: whether each photo is held out, and whether it is a copy of another."""
    groups = _group_duplicates(hashes)
    order = np.lexsort((split_values, -pixel_counts, groups))
    representatives = order[np.unique(groups[order], return_index=True)[1]][groups]
    is_held_out = split_values[representatives] < VALIDATION_FRACTION
    return is_held_out & ~is_held_out.all(), representatives != np.arange(len(groups))


def _group_duplicates(hashes: np.ndarray) -> np.ndarray:
    """Label the connected components of near `hashes`, comparing only pairs with two equal bytes."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    edges = [np.empty((2, 0), np.intp)]
    for first_shift, second_shift in combinations(range(0, 64, 8), 2):
        keys = distinct & np.uint64(0xFF << first_shift | 0xFF << second_shift)
        order = keys.argsort()
        keys, values = keys[order], distinct[order]
        active, offset = np.arange(len(keys)), 0
        while len(active):
            offset += 1
            active = active[active + offset < len(keys)]
            active = active[keys[active] == keys[active + offset]]
            near = active[np.bitwise_count(values[active] ^ values[active + offset]) <= _MAX_HAMMING_DISTANCE]
            edges.append(order[np.stack([near, near + offset])])
    rows, columns = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(distinct),) * 2)
    groups: np.ndarray = connected_components(graph, directed=False)[1][inverse]
    return groups
