"""`anchorcomp settings`: every key with its value, source and meaning."""

__lazy_modules__ = [
    "anchorcomp.config.loader",
    "anchorcomp.config.reference",
    "anchorcomp.config.site",
    "anchorcomp.config.sweep",
]

import argparse
import shlex

from anchorcomp.config.loader import load_settings_with_sources
from anchorcomp.config.reference import list_entries
from anchorcomp.config.site import load_site
from anchorcomp.config.sweep import format_value
from anchorcomp.utils.errors import UserError, require, suggest_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="PREFIX | key=value",
        help="a prefix such as train selects keys; settings such as preset=sdxl or out=DIR select the values",
    )


def run_command(args: argparse.Namespace) -> int:
    prefixes = [argument for argument in args.arguments if "=" not in argument]
    require(
        len(prefixes) <= 1, f"Give one PREFIX, not {' and '.join(prefixes)}. Write settings as key=value."
    )
    prefix = prefixes[0].lower() if prefixes else ""
    settings, sources = load_settings_with_sources([item for item in args.arguments if "=" in item])
    entries = list_entries(settings, load_site(settings.site, settings.site_overrides))
    selected = [entry for entry in entries if entry.key.lower().startswith(prefix)]
    if not selected:
        keys = {entry.key for entry in entries}
        hint = suggest_name(prefix, keys | {key.partition(".")[0] for key in keys})
        raise UserError(f"No setting starts with {prefixes[0]}. {hint}")
    for key, value, description in selected:
        source = sources.get(key, f"site {settings.site}" if key.startswith("site.") else "default")
        print(f"{key}={shlex.quote(format_value(value))}  ({source})\n    {description}")
    return 0
