"""The key=value arguments that several commands accept."""

__lazy_modules__ = ["anchorcomp.config.loader", "anchorcomp.config.settings"]

import argparse

from anchorcomp.config.loader import SETTINGS_FILE, load_settings
from anchorcomp.config.settings import Settings
from anchorcomp.utils.errors import UserError


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="key=value",
        help="such as preset=demo, data=DIR, out=DIR, base=NAME, category=desert, variant=paper, "
        "site=FILE or train.steps=2000; they are saved in the output directory for later commands",
    )


def load_experiment(args: argparse.Namespace) -> Settings:
    """Load `args.settings`, and raise UserError unless they name an existing experiment."""
    settings = load_settings(args.settings)
    output_directory = settings.output_directory
    if not (output_directory / SETTINGS_FILE).exists():
        siblings = sorted(f"out={path.parent}" for path in output_directory.parent.glob(f"*/{SETTINGS_FILE}"))
        suggestion = " or ".join(siblings[:5]) or "out= or preset="
        raise UserError(f"{output_directory} contains no experiment. Select one with {suggestion}.")
    return settings
