"""Train the packaged detectors: `teacher`, then `skyline`; `judge` is independent. See docs/detectors.md."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from anchorcomp.detectors import dinov2, skyline
from anchorcomp.detectors.evaluator import EvaluatorHead
from anchorcomp.model.base import Base
from anchorcomp.training.detector.datasets import (
    load_labelled_examples,
    load_unlabelled_images,
    render_pattern_examples,
    render_scene_examples,
)
from anchorcomp.training.detector.labelled import LabelledPhoto, list_labelled_photos
from anchorcomp.training.detector.networks import TEACHER_SIZE, SkylineNetwork, Teacher
from anchorcomp.training.detector.optimization import Mixture, label_images, train_network
from anchorcomp.training.muon import Muon
from anchorcomp.utils.device import get_default_device
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import atomic_write
from anchorcomp.utils.progress import Progress

WEIGHT_DECAY = 0.05
CALIBRATION_IMAGES = 96


def train_teacher(args: argparse.Namespace, photos: list[LabelledPhoto]) -> None:
    teacher = Teacher()
    optimizer = torch.optim.AdamW(teacher.parameters(), betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY)
    mixture = [*_load_training_split(photos, 0.93), (render_pattern_examples(args.drawn), 0.07)]
    train_network(
        teacher,
        optimizer,
        mixture,
        Progress("teacher"),
        input_size=TEACHER_SIZE,
        **_get_training_options(args),
    )
    _save_weights(teacher, args.out)


def train_skyline(args: argparse.Namespace, photos: list[LabelledPhoto]) -> None:
    paths = sorted(args.unlabelled.rglob("*.jpg"))
    require(bool(paths), f"--unlabelled {args.unlabelled} has no .jpg file. Give a directory of landscapes.")
    require(bool(args.teacher or args.init), "Give --teacher, or --init to fine-tune on its own labels.")
    images = load_unlabelled_images(paths, load_labelled_examples(photos).images)
    require(len(images) > 0, f"--unlabelled {args.unlabelled} has only copies of labelled photos.")
    progress, network, device = Progress("skyline"), SkylineNetwork(), get_default_device()
    if args.init:
        pixels = torch.from_numpy(images[:CALIBRATION_IMAGES]).permute(0, 3, 1, 2) / 255
        network.load_onnx(args.init, F.interpolate(pixels, skyline.SIZE, mode="area"))
    progress.log(f"Labelling {len(images)} of {len(paths)} photos; the rest duplicate labelled ones.")
    if args.teacher:
        teacher = Teacher().to(device).eval()
        teacher.load_state_dict(load_file(args.teacher))
        model_labelled = label_images(teacher, images, TEACHER_SIZE)
    else:
        model_labelled = label_images(network.to(device), images, skyline.SIZE)
    mixture = [
        *_load_training_split(photos, 0.3),
        (model_labelled, 0.54),
        (render_scene_examples(args.drawn), 0.08),
        (render_pattern_examples(3 * args.drawn), 0.08),
    ]
    optimizer = Muon(network.decoder.parameters(), WEIGHT_DECAY)
    optimizer.add_parameters(network.stages.parameters(), lr_scale=1 / 3)  # pretrained
    train_network(
        network,
        optimizer,
        mixture,
        progress,
        input_size=skyline.SIZE,
        **_get_training_options(args),
        photometric_fraction=0.5,  # a small network depends mostly on colour
        use_bf16=False,  # on a CPU, depthwise convolutions run at half speed in bf16
    )
    with atomic_write(args.out) as temporary_path:
        network.export_onnx(temporary_path)


def train_evaluator(args: argparse.Namespace, photos: list[LabelledPhoto]) -> None:
    head = EvaluatorHead()
    if args.init:
        head.load_state_dict(load_file(args.init))
    mixture = [*_load_training_split(photos, 0.9), (render_pattern_examples(args.drawn), 0.1)]
    train_network(
        head,
        Muon(head.parameters(), WEIGHT_DECAY),
        mixture,
        Progress("evaluator"),
        input_size=dinov2.SIZE,
        **_get_training_options(args),
    )
    if args.init:  # the mean of both keeps what a short fine-tuning forgets (Wortsman et al., 2022)
        initial, tuned = load_file(args.init), head.cpu().state_dict()
        head.load_state_dict({name: (initial[name] + tensor) / 2 for name, tensor in tuned.items()})
    _save_weights(head, args.out)


def _get_training_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "batch_size": args.batch,
        "seconds": args.seconds,
        "learning_rate": args.learning_rate,
        "bases": [Base(source) for source in args.vae],
    }


def _load_training_split(photos: list[LabelledPhoto], fraction: float) -> Mixture:
    """Return the training photos with the total weight `fraction`, mostly on natural scenes."""
    mixture = []
    for is_natural, weight in ((True, 0.75), (False, 0.25)):
        selected = [photo for photo in photos if photo.split == "train" and photo.is_natural == is_natural]
        require(bool(selected), f"labels.csv has no training photo with natural={int(is_natural)}. Add some.")
        mixture.append((load_labelled_examples(selected), fraction * weight))
    return mixture


def _save_weights(network: torch.nn.Module, path: Path) -> None:
    """Write the state of `network` to `path`, with matrices and kernels in float16."""
    weights = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
    }
    with atomic_write(path) as temporary_path:
        save_file(weights, temporary_path, {"version": "1"})


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m anchorcomp.training.detector", description=__doc__, allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True)
    for name, train, batch_size, seconds in (
        ("teacher", train_teacher, 8, 360),
        ("skyline", train_skyline, 24, 2400),
        ("judge", train_evaluator, 6, 1000),
    ):
        command = commands.add_parser(
            name, formatter_class=argparse.ArgumentDefaultsHelpFormatter, allow_abbrev=False
        )
        command.set_defaults(train=train, init=None, teacher=None)
        command.add_argument("--skylines", type=Path, required=True, help="labels.csv, images/ and sky/")
        command.add_argument("--coco", type=Path, required=True, help="COCO with COCO-Stuff's annotations")
        command.add_argument("--out", type=Path, required=True, help="the weights file to write")
        command.add_argument("--seconds", type=float, default=seconds, help="training time")
        command.add_argument("--batch", type=int, default=batch_size, help="images per step")
        command.add_argument("--drawn", type=int, default=1000, help="patterns, and scenes, to render")
        command.add_argument("--learning-rate", type=float, default=4e-3, help="the peak")
        command.add_argument("--vae", nargs="*", default=[], help="bases whose VAEs degrade images")
        if name != "teacher":
            command.add_argument("--init", type=Path, help="weights to fine-tune, as --out writes them")
        if name == "skyline":
            command.add_argument("--teacher", type=Path, help="the file that `teacher` wrote")
            command.add_argument(
                "--unlabelled", type=Path, required=True, help="a directory of .jpg landscapes"
            )
    args = parser.parse_args(argv)
    for option in ("seconds", "batch", "drawn"):
        require(getattr(args, option) > 0, f"--{option} {getattr(args, option)} must be greater than 0.")
    for option in ("init", "teacher"):
        path = getattr(args, option)
        require(path is None or path.is_file(), f"--{option} {path} is not a file.")
    require(not args.out.is_dir(), f"--out {args.out} is a directory. Name the weights file.")
    photos = list_labelled_photos(args.skylines, args.coco)
    torch.manual_seed(0)
    args.train(args, photos)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(str(error))
