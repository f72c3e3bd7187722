"""`anchorcomp fit`: a horizon adapter for a base, without Slurm or a data set."""

__lazy_modules__ = ["anchorcomp.cluster.signals", "anchorcomp.fit.api"]

import argparse
import shlex

from anchorcomp.cluster.signals import interrupt_on_signals
from anchorcomp.fit.api import fit_adapter
from anchorcomp.utils.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--base", required=True, help="a hub name, a diffusers directory or a .safetensors file")
    add_argument("--photos", metavar="DIR", help="a few dozen landscapes; by default the base generates them")
    add_argument("--out", required=True, metavar="ADAPTER", help="a new directory or .safetensors file")
    add_argument("settings", nargs="*", metavar="key=value", help="such as train.steps=500 or offload=model")


def run_command(args: argparse.Namespace) -> int:
    for argument in args.settings:
        require("=" in argument, f"{argument!r} is not a setting. Write it as key=value.")
    with interrupt_on_signals():
        path = fit_adapter(
            args.base, args.photos, args.out, settings=dict(item.split("=", 1) for item in args.settings)
        )
    print(f"Try: anchorcomp draw mountain --adapter {shlex.quote(str(path))} --horizon lower-third")
    return 0
