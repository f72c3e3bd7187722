"""Renders synthetic scenes, which an experiment uses instead of photos."""

__lazy_modules__ = ["cv2", "joblib", "PIL", "anchorcomp.data.synthetic.scenes"]

import csv
from dataclasses import astuple
from itertools import cycle, islice
from pathlib import Path

import cv2
from joblib import Parallel, delayed
from PIL import Image

from anchorcomp.config.data import SCENE_CATEGORIES, SceneSettings
from anchorcomp.config.settings import Settings
from anchorcomp.data.annotations.source import LABELS_FILE, SCENE_MASKS, SCENE_SUBJECTS
from anchorcomp.data.synthetic.scenes import SCENE_CLASSES, render_scene
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.utils.io import atomic_write, compute_digest
from anchorcomp.utils.ledger import create_collision_error

VERSION = 1  # increment when a seed renders a different image
CAPTIONS_FILE = "captions.csv"
_MARKER_FILE = ".rendered"
_SCENES_PER_WORKER = 100

type Row = tuple[str | float, ...]


def list_scene_categories(scene_count: int) -> list[str]:
    """Return the category of each of `scene_count` scenes."""
    return list(islice(cycle(SCENE_CATEGORIES), scene_count))


def plan_rendering(settings: Settings) -> Step:
    if settings.photo_directory.exists() and not (settings.photo_directory / _MARKER_FILE).exists():
        raise create_collision_error(settings.photo_directory)
    return Step("render", (Task("render", "all", compute_digest(VERSION, settings.scenes)),))


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    return [settings.photo_directory]


def run_rendering(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    scene_count = settings.scenes.count
    parallel = Parallel(max(1, min(context.cpus, scene_count // _SCENES_PER_WORKER)), return_as="generator")
    with atomic_write(settings.photo_directory) as directory:
        directory.mkdir()
        (directory / _MARKER_FILE).touch()
        jobs = (
            delayed(_write_scene)(directory, category, index, settings.scenes)
            for index, category in enumerate(list_scene_categories(scene_count))
        )
        captions: list[Row] = [("file", "caption", "category", "true_horizon_y", "version")]
        subjects: list[Row] = [("file", "x", "y", "width", "height")]
        for completed_count, (row, box) in enumerate(parallel(jobs), 1):
            captions.append((*row, VERSION))
            subjects += [(row[0], *box)] if box else []
            context.progress("scenes", completed_count, scene_count)
        _write_table(directory / CAPTIONS_FILE, captions)
        if settings.scenes.objects:
            _write_table(directory / SCENE_SUBJECTS, subjects)
            labels = (f"{index}: {name}\n" for index, name in enumerate(["unlabeled", *SCENE_CLASSES]))
            (directory / SCENE_MASKS / LABELS_FILE).write_text("".join(labels))
    return [settings.photo_directory / CAPTIONS_FILE]


def _write_table(path: Path, rows: list[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _write_scene(directory: Path, category: str, index: int, scenes: SceneSettings) -> tuple[Row, Row]:
    """Render scene `index` into `directory`, and return its caption row and its subject's box."""
    cv2.setNumThreads(1)
    size = (scenes.width, scenes.height)
    scene = render_scene(category, scenes.seed << 32 | index, size, objects=scenes.objects)
    name = f"{category}/{index:06d}.png"
    images = {directory / name: scene.image}
    if scenes.objects:
        images[directory / SCENE_MASKS / name] = scene.mask
    for path, pixels in images.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, compress_level=1)
    box = tuple(round(value, 4) for value in astuple(scene.subject)) if scene.subject else ()
    return (name, scene.caption, category, f"{scene.horizon_y:.4f}"), box
