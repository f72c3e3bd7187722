"""Overlapping run-length encoded masks, rasterized only at the pixels that a layout samples.

pycocotools decodes one mask at a time at full size, which takes several times as long, and does not
expose the runs of a compressed string.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

_MAX_CHARACTERS_PER_RUN = 7  # of 5 bits each


def decode_runs(strings: Sequence[bytes], pixel_count: int) -> list[np.ndarray]:
    """Return the run lengths of each of COCO's compressed `strings`, starting with a run of zeros.

    A number is signed and little-endian, with 5 bits in each character from "0" and a sixth bit that
    continues it. From the fourth on, a number is the difference from the run two before.
    """
    codes = np.frombuffer(b"".join(strings), np.uint8) - np.uint8(ord("0"))
    last_indices = np.flatnonzero(codes < 32)
    lengths = last_indices - np.concatenate(([-1], last_indices[:-1]))
    if codes.max(initial=0) >= 64 or lengths.max(initial=0) > _MAX_CHARACTERS_PER_RUN:
        raise ValueError("its counts are not compressed RLE")
    numbers = ((codes.take(last_indices) ^ 16).view(np.int8) - 16).astype(np.int64)
    pending, offset = np.flatnonzero(lengths > 1), 1
    while pending.size:
        numbers[pending] = numbers[pending] << 5 | codes[last_indices[pending] - offset] & 31
        offset += 1
        pending = pending[lengths[pending] > offset]
    bounds = last_indices.searchsorted([0, *accumulate(map(len, strings))]).tolist()
    masks = [numbers[start:end] for start, end in pairwise(bounds)]
    for runs in masks:
        for differences in (runs[1::2], runs[2::2]):
            differences[:] = np.add.accumulate(differences)
    if numbers.min(initial=0) < 0 or any(np.add.reduce(runs) != pixel_count for runs in masks):
        raise ValueError("its runs do not cover the image")
    return masks


@dataclass(frozen=True, eq=False)
class MaskStack:
    """A map in which a pixel holds the id of the last mask that covers it, or 0."""

    shape: tuple[int, int]  # height and width
    runs_by_id: dict[int, np.ndarray]  # column-major, from `decode_runs`

    def sample_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the ids [len(rows), len(columns)] at the ascending indices `rows` and `columns`."""
        height, width = self.shape
        is_sampled = np.bincount(columns, minlength=width + 1) > 0
        column_offsets = is_sampled.cumsum() - is_sampled  # among the distinct sampled columns
        id_type = np.min_scalar_type(max(self.runs_by_id, default=0))
        samples = np.zeros(column_offsets[-1] * len(rows), id_type)
        if self.runs_by_id:
            # Convert the end of every run to the number of samples before it.
            ends = np.concatenate([np.add.accumulate(runs) for runs in self.runs_by_id.values()])
            end_columns = ends // height
            row_offsets = rows.searchsorted(np.arange(height))[ends - end_columns * height]
            ends = (column_offsets * len(rows))[end_columns] + is_sampled[end_columns] * row_offsets
            lengths = ends[1:] - ends[:-1]
            is_covered = np.zeros(len(ends), bool)
            is_covered[::2] = True
            first = 0
            for mask_id, runs in self.runs_by_id.items():
                count = len(runs) // 2 * 2 - 1  # from the first run of ones to the last
                if count > 0:
                    mask = is_covered[:count].repeat(lengths[first : first + count])
                    np.copyto(samples[ends[first] : ends[first + count]], mask_id, where=mask)
                first += len(runs)
        return samples.reshape(-1, len(rows)).take(column_offsets[columns], axis=0).T
