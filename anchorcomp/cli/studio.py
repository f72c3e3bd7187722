"""`anchorcomp studio` serves a page that generates images with one adapter. See docs/studio.md."""

__lazy_modules__ = [
    "anchorcomp.compose.artist",
    "anchorcomp.compose.resolution",
    "anchorcomp.steering.serialization",
    "anchorcomp.studio.evaluator",
    "anchorcomp.studio.session",
]

import argparse
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from anchorcomp.cli.draw_options import add_device_options
from anchorcomp.compose.artist import Artist
from anchorcomp.compose.resolution import find_adapter
from anchorcomp.config.data import SubjectSettings
from anchorcomp.steering.serialization import read_adapter_config
from anchorcomp.studio.evaluator import load_evaluator
from anchorcomp.studio.session import StudioSession
from anchorcomp.utils.errors import UserError, require

_LOOPBACK = "127.0.0.1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", required=True, help="an adapter's file, directory or hub name")
    parser.add_argument("--base", help="a diffusers directory, file or hub name (default: the adapter's)")
    add_device_options(parser.add_argument)
    parser.add_argument(
        "--subject-detector",
        default=SubjectSettings().detector,
        metavar="NAME",
        help="measures subjects: a hub name or a directory (default: %(default)s)",
    )
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")
    parser.add_argument(
        "--host",
        default=_LOOPBACK,
        help=f"the address to listen on (default: {_LOOPBACK}, this machine only)",
    )


def run_command(args: argparse.Namespace) -> int:
    require(
        find_spec("gradio") is not None,
        'The studio needs Gradio. In anchorcomp\'s directory, run: pip install ".[studio]"',
    )
    require(args.port is None or 0 < args.port < 2**16, f"--port {args.port} must be from 1 to 65535.")
    security = import_module("anchorcomp.studio.security")  # this and the server need the studio extra
    security.check_address(args.host, args.port)
    read_adapter_config(find_adapter(args.adapter))
    print("Loading the model...", file=sys.stderr, flush=True)
    artist = Artist(args.adapter, args.base, precision=args.precision or "auto", device=args.device)
    if warning := artist.describe_base_mismatch():
        print(warning, file=sys.stderr)
    try:
        evaluator = load_evaluator(artist.adapter, args.subject_detector)
    except UserError as error:
        evaluator = None
        print(f"Subjects and layouts will not be measured. {error}", file=sys.stderr)
    serve_studio = import_module("anchorcomp.studio.server").serve_studio
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # delete the images on either, as on Ctrl-C
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="anchorcomp-studio-") as directory,  # mode 0700
        serve_studio(StudioSession(artist, Path(directory), evaluator), args.host, args.port) as url,
        suppress(KeyboardInterrupt),
    ):
        if not security.is_loopback(args.host):
            print(
                f"Traffic to {args.host} is not encrypted. Outside a trusted network, use ssh -L.",
                file=sys.stderr,
            )
        print(
            f"The studio is at {url}\nThis address is its password. Ctrl-C stops it and deletes the images, "
            "so download them first.",
            flush=True,
        )
        threading.Event().wait()
    return 0
