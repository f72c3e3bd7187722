"""A source of layouts, and the file names that annotations use."""

from dataclasses import dataclass

LABELS_FILE = "labels.txt"
# Beside rendered scenes. Hidden, so that they are not read as photos and captions.
SCENE_MASKS, SCENE_SUBJECTS = ".masks", ".subjects.csv"


@dataclass(frozen=True)
class AnnotationSource:
    kind: str
    path: str  # a JSON file, or a directory of maps or masks
    detail: str = ""  # maps: their labels.txt; panoptic: the directory of PNGs; masks: the class
