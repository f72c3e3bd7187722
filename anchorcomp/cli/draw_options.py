"""The options of `anchorcomp draw`."""

import argparse
from collections.abc import Callable
from pathlib import Path

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def add_draw_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        'anchorcomp draw "PROMPT" --adapter ADAPTER [--horizon 0.333] [--seed 1] [--out picture.png] ...\n'
        "       anchorcomp draw --prompts FILE --adapter ADAPTER --out DIR ..."
    )
    add_option = parser.add_argument
    add_option("prompt", nargs="?", metavar="PROMPT")
    add_option("--seed", type=int, metavar="N", help="(default: a random one, which is printed)")
    add_option(
        "--out",
        type=Path,
        metavar="PATH",
        help="(default: picture.png, or the directory `images` with --prompts or --count)",
    )
    add_option("--overwrite", action="store_true", help="replace files that exist")
    add_option("--again", type=Path, metavar="PNG", help="generate this image again from its record")

    add_option = parser.add_argument_group("model").add_argument
    add_option("--adapter", help="a .safetensors file, a directory or a hub name")
    add_option("--revision", help="a branch, tag or commit of the adapter's hub repository")
    add_option("--subfolder", metavar="PATH", help="the adapter's directory in that repository")
    add_option(
        "--base", help="a .safetensors file, a diffusers directory or a hub name (default: the adapter's)"
    )
    add_option(
        "--lora", action="append", metavar="FILE[:SCALE]", help="merge a LoRA into the base; repeatable"
    )
    add_device_options(add_option)

    add_option = parser.add_argument_group("composition").add_argument
    add_option("--horizon", metavar="Y", help="from 0 at the top to 1, or upper-third, middle or lower-third")
    add_option("--tilt", metavar="DEGREES", help="camera roll, -15 to 15; positive lowers the right end")
    add_option("--skyline", metavar="Y,Y,...", help="heights at evenly spaced columns, left edge to right")
    add_option("--like", type=Path, metavar="PHOTO", help="take the horizon and skyline from a photo")
    add_option(
        "--subject", metavar="BOX", help="x,y or x,y,width,height, or upper-left, lower-right, centre, ..."
    )
    add_option("--layout", type=Path, metavar="FILE", help="a painted mask, or a file of boxes")
    add_option("--legend", type=Path, metavar="FILE", help="the class of each of the mask's colours")
    add_option("--exact", action="store_true", default=None, help="crop so that the horizon is within 0.005")

    add_option = parser.add_argument_group("several images").add_argument
    add_option(
        "--prompts", type=Path, metavar="FILE", help="one prompt a line, or CSV with a `prompt` column"
    )
    add_option(
        "--count", dest="images_per_prompt", type=int, metavar="N", help="numbered images for each prompt"
    )
    add_option(
        "--batch-size", type=int, metavar="N", help="of those two (default: 2 megapixels, at most 8 images)"
    )
    add_option(
        "--best-of",
        dest="count",
        type=int,
        metavar="N",
        help="generate N seeds and rank them by horizon error",
    )
    add_option(
        "--sweep",
        nargs="?",
        const="horizon",
        metavar="WHAT[=A,B,C]",
        help="a sheet of one seed over horizon (the default), tilt, strength, lora-strength or guidance",
    )

    add_option = parser.add_argument_group("size (default: the adapter's)").add_argument
    add_option("--width", type=int, metavar="PIXELS")
    add_option("--height", type=int, metavar="PIXELS")
    add_option("--aspect", metavar="W:H", help="such as 3:2 or 0.8")
    add_option("--upscale", type=int, choices=[2], help="double each side with the refiner")
    add_option(
        "--refiner", type=Path, metavar="DIR", help="(default: the directory `refiner` beside the adapter)"
    )

    add_option = parser.add_argument_group("sampling (default: the adapter's)").add_argument
    add_option("--negative-prompt", metavar="TEXT")
    add_option("--steps", type=int, metavar="N")
    add_option("--guidance", type=float, metavar="G", help="how closely the prompt is followed")
    add_option("--anchor-guidance", type=float, metavar="G", help="the same for the composition")
    add_option(
        "--strength", dest="anchor_strength", type=float, metavar="S", help="of the composition; 1 as trained"
    )
    add_option("--lora-strength", type=float, metavar="S", help="of the adapter's LoRA; 1 as trained")
    add_option(
        "--scheduler", metavar="NAME", help="euler, euler-a, ddim, dpm++, unipc, ... or a diffusers class"
    )
    add_option("--image", type=Path, metavar="FILE", help="start from this image instead of pure noise")
    add_option(
        "--image-strength",
        type=float,
        metavar="S",
        help="the fraction of the steps that run on it (default: 0.6)",
    )


def add_device_options(add_option: Callable[..., object]) -> None:
    add_option("--device", help="cpu, cuda, cuda:N, mps or xpu (default: cuda if available, else cpu)")
    add_option(
        "--dtype",
        dest="precision",
        type=lambda name: _PRECISIONS.get(name, name),
        choices=["auto", *_PRECISIONS.values()],
        help="of the denoiser (default: bf16 on a CUDA GPU that has it, else fp32)",
    )
