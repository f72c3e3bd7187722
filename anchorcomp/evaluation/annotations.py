"""The layouts and subjects of an experiment's photos, cropped to the aspect ratio of generated images."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from anchorcomp.composition.types import MAX_REGIONS, Box, Layout, Window, compute_central_window
from anchorcomp.config.settings import MIXED, Settings
from anchorcomp.data.annotations.store import Annotations, read_experiment_photos
from anchorcomp.evaluation.prompts import Prompt
from anchorcomp.utils.errors import require

_LAYOUT_CACHE_SIZE = 64
_PROBE_SIZE = (64, 64)  # a layout with no labelled pixel at this size is skipped
_MAX_SUBJECTS = 1000  # training subjects that the requested sizes are selected from
_SIZE_COUNT = 17


class CroppedAnnotations:
    """Annotations by photo file name. Photos are ordered by content hash, which is a fixed shuffle."""

    def __init__(self, settings: Settings) -> None:
        self._image_size = settings.generate.width, settings.generate.height
        self._annotations = Annotations(settings)
        self.classes = self._annotations.classes
        photos = sorted(read_experiment_photos(settings), key=lambda photo: photo.sha)
        self._photos = {photo.file: photo for photo in photos}
        self.read_layout = lru_cache(_LAYOUT_CACHE_SIZE)(self._read_layout)
        self.list_prompts = lru_cache(self._list_prompts)
        self.list_subject_sizes = lru_cache(self._list_subject_sizes)

    def read_subject(self, file: str) -> Box | None:
        """Return the cropped subject box of the photo `file`, or None if it has none."""
        box = self._annotations.get_subject(self._photos[file])
        return box and box.crop(self._compute_window(file))

    def _read_layout(self, file: str) -> Layout:
        """Return the `MAX_REGIONS` largest regions in the crop of the photo `file`."""
        return self._crop_layout(file, *self._image_size).select_largest(MAX_REGIONS)

    def _crop_layout(self, file: str, width: int, height: int) -> Layout:
        layout = self._annotations.read_layout(self._photos[file]) or Layout(np.zeros((1, 1), np.uint8), ())
        return layout.crop(self._compute_window(file), width, height)

    def _list_prompts(self, category: str, split: str, count: int) -> list[Prompt]:
        """Return the captions of up to `count` photos in `split` whose crop has a labelled region."""
        files = self._iter_files(category, split)
        labelled = (file for file in files if self._crop_layout(file, *_PROBE_SIZE).regions.any())
        photos = [self._photos[file] for file in islice(labelled, count)]
        require(
            bool(photos),
            f"No {'held-out' if split == 'val' else 'training'} photo of category={category} has a layout. "
            "10% of the photos are held out: add annotated photos, and see annotations.html.",
        )
        return [Prompt(photo.caption, photo.category, photo.file) for photo in photos]

    def _list_subject_sizes(self, category: str) -> list[list[float]]:
        """Return [width, height] of training subjects at even steps from the 10th to 90th area percentile."""
        subjects = map(self.read_subject, self._iter_files(category, "train"))
        boxes = list(islice(filter(None, subjects), _MAX_SUBJECTS))
        require(bool(boxes), f"No training photo of category={category} has a subject. See annotations.html.")
        boxes.sort(key=lambda box: box.width * box.height)
        selected = (boxes[int(fraction * len(boxes))] for fraction in np.linspace(0.1, 0.9, _SIZE_COUNT))
        return [[box.width, box.height] for box in selected]

    def _iter_files(self, category: str, split: str) -> Iterator[str]:
        for photo in self._photos.values():
            if photo.split == split and category in (MIXED, photo.category):
                yield photo.file

    def _compute_window(self, file: str) -> Window:
        photo = self._photos[file]
        return compute_central_window(photo.width, photo.height, *self._image_size)
