"""Settings for reading photos and their annotations, and for rendering synthetic scenes."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from anchorcomp.config.schema import Count, Fraction, ImageCount, PositiveCount, Seed, define_section
from anchorcomp.utils.io import create_added_field

AUTO, SIDECARS, FILENAMES, NONE = "auto", "sidecars", "filenames", "none"
# Annotation formats: COCO instances and stuff, class maps, COCO panoptic, LVIS, and binary masks.
COCO, MAPS, PANOPTIC, LVIS, MASKS = ANNOTATION_KINDS = ("coco", "maps", "panoptic", "lvis", "masks")
SCENE_CATEGORIES = ("mountain", "forest", "desert", "ocean")
SCENE_SUBJECT = "balloon"

_KEYWORDS = {
    "mountain": "peak summit ridge cliff canyon alpine alps volcano hill rocky mountainous highland gorge",
    "forest": "tree woods woodland jungle rainforest pine foliage grove valley park moss fern leaves",
    "desert": "dune sand sandy arid cactus mesa sahara savanna prairie field plain badlands barren",
    "ocean": "sea beach coast coastline shore wave surf bay island lake river water harbor reef",
    "sky": "skies cloud cloudy sunset sunrise star aurora moon rainbow storm twilight galaxy",
    "arctic": "ice iceberg glacier polar tundra frozen snow snowy frost antarctic antarctica icy",
}


def _add_default_keywords(keywords: dict[str, list[str]]) -> dict[str, list[str]]:
    return {category: text.split() for category, text in _KEYWORDS.items()} | keywords


@define_section("scenes.")
class SceneSettings:
    count: ImageCount = 0
    """Above 0, this many rendered scenes replace `data`."""
    width: Annotated[int, Field(ge=16, le=4096)] = 128
    """Scene width in pixels."""
    height: Annotated[int, Field(ge=16, le=4096)] = 128
    """Scene height in pixels."""
    seed: Seed = 0
    """Random seed of the scenes."""
    objects: bool = create_added_field(False)
    """Add a second terrain, a house and a balloon, with class maps and subject boxes."""


@define_section("extract.")
class ExtractSettings:
    detector: Literal["skyline", "paper"] = "skyline"
    """Horizon detector that labels the photos."""
    revision: Count = create_added_field(0)
    """Raise it to measure every photo again with the installed detector weights. New anchors retrain."""
    shard_size: PositiveCount = 2000
    """Photos per task."""
    captions: str = AUTO
    """Caption table relative to `data`, `auto` (find one), `sidecars` (no table), `filenames` or `none`."""
    require_captions: bool = create_added_field(True)
    """Refuse to train if no photo has a caption or a category directory."""
    folder_categories: bool = True
    """Use directory names as categories."""
    categories: list[str] = field(default_factory=lambda: list(_KEYWORDS))
    """What keywords and CLIP choose from, for photos that no column or directory gives a category."""
    keywords: Annotated[dict[str, list[str]], AfterValidator(_add_default_keywords)] = field(
        default_factory=lambda: _add_default_keywords({})
    )
    """Caption words that select the category NAME. The name itself always counts."""
    fallback_category: str = ""
    """Category of photos that neither keywords nor CLIP classify."""
    clip_model: str = "ViT-L-14-quickgelu"
    """open_clip architecture of the category classifier."""
    clip_weights: str = "timm/vit_large_patch14_clip_224.openai"
    """Its weights: a hub name, a file, or `none`."""
    clip_threshold: Fraction = 0.35
    """Minimum probability at which CLIP's category is accepted."""


@define_section("layout.")
class LayoutSettings:
    annotations: list[str] = field(default_factory=list)
    """Annotation files or directories. Empty: those found in `data`."""
    source: Literal["auto", "coco", "maps", "panoptic", "lvis", "masks"] = "auto"
    """Annotation format to read from a directory that holds several."""


@define_section("subject.")
class SubjectSettings:
    table: str = ""
    """Table of subject boxes. Empty: `subject.detector` finds them."""
    detector: str = "facebook/detr-resnet-50"
    """Object detector: a hub name or a directory."""
