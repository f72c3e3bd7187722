"""`anchorcomp push` uploads an adapter with a model card. See docs/drawing.md."""

__lazy_modules__ = [
    "anchorcomp.compose.artist",
    "anchorcomp.compose.resolution",
    "anchorcomp.report.publication",
    "anchorcomp.steering.serialization",
    "anchorcomp.utils.hub",
    "anchorcomp.utils.io",
    "tempfile",
]

import argparse
import re
import sys
import tempfile
from pathlib import Path

from anchorcomp.cli.draw_options import add_device_options
from anchorcomp.compose.artist import Artist
from anchorcomp.compose.resolution import check_subfolder, find_adapter
from anchorcomp.report.publication import UNKNOWN_LICENSE, generate_samples, write_publication
from anchorcomp.steering.serialization import read_adapter_config
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.hub import check_upload_token, is_hub_name, upload_directory
from anchorcomp.utils.io import atomic_write

_DEFAULT_PROMPTS = ("mountain lake", "desert")
_MAX_SAMPLE_COUNT = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("adapter", type=Path, metavar="ADAPTER", help="its directory or its .safetensors file")
    add_option("name", metavar="HUB_NAME", help="OWNER/NAME; it is created if it does not exist")
    add_option("--public", action="store_true", help="make a new repository public (default: private)")
    add_option("--license", metavar="ID", help="one of the hub's identifiers, such as mit or apache-2.0")
    add_option("--subfolder", default="", metavar="PATH", help="upload into this directory of the repository")
    add_option(
        "--samples",
        type=int,
        default=6,
        metavar="N",
        help="images for the card; 0 needs no base (default: 6)",
    )
    add_option("--prompt", action="append", metavar="TEXT", help="of the samples; repeatable")
    add_option("--base", help="for the samples (default: the adapter's)")
    add_device_options(add_option)
    add_option(
        "--dry-run",
        type=Path,
        metavar="DIR",
        help="write the files to this new directory, and upload nothing",
    )


def run_command(args: argparse.Namespace) -> int:
    require(is_hub_name(args.name), f"HUB_NAME={args.name} must be OWNER/NAME.")
    require(
        0 <= args.samples <= _MAX_SAMPLE_COUNT,
        f"--samples {args.samples} must be from 0 to {_MAX_SAMPLE_COUNT}.",
    )
    require(
        args.license is None or bool(re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", args.license)),
        f"--license {args.license} must be a lowercase hub identifier, such as mit or apache-2.0.",
    )
    require(
        not (args.dry_run and args.dry_run.exists()),
        f"--dry-run {args.dry_run} exists. Name a new directory.",
    )
    check_subfolder(args.subfolder)
    adapter_path = find_adapter(args.adapter)
    read_adapter_config(adapter_path)
    if not args.dry_run:
        check_upload_token()

    samples = []
    if args.samples:
        print(f"Generating {args.samples} sample images...", file=sys.stderr, flush=True)
        try:
            artist = Artist(adapter_path, args.base, precision=args.precision or "auto", device=args.device)
        except UserError as error:
            raise UserError(f"{error} With --samples 0, no base is needed.") from error
        samples = generate_samples(artist, args.prompt or _DEFAULT_PROMPTS, args.samples)
    source = f"{args.name}:{args.subfolder}" if args.subfolder else args.name
    with atomic_write(args.dry_run) if args.dry_run else tempfile.TemporaryDirectory() as directory:
        if write_publication(Path(directory), adapter_path, source, samples, args.license) == UNKNOWN_LICENSE:
            print("The card states no licence. Choose one with --license.", file=sys.stderr)
        url = args.dry_run or upload_directory(
            Path(directory), args.name, args.subfolder, is_private=not args.public
        )
    print(f"Wrote {url}" if args.dry_run else f"Uploaded: {url}\nUse it with --adapter {source}")
    return 0
