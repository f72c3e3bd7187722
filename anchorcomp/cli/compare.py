"""`anchorcomp compare`: one report over several experiments."""

__lazy_modules__ = ["anchorcomp.report.comparison", "anchorcomp.report.table", "anchorcomp.stages.report"]

import argparse
from pathlib import Path

from anchorcomp.report.comparison import build_comparison, write_comparison
from anchorcomp.report.table import format_markdown
from anchorcomp.stages.report import read_report_settings
from anchorcomp.utils.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directories",
        nargs="+",
        metavar="DIR",
        help="an out= directory that has a report, or an earlier state of one in its archive/",
    )
    parser.add_argument(
        "--to",
        type=Path,
        default=Path("comparison"),
        metavar="DIR",
        help="output directory (default: comparison)",
    )


def run_command(args: argparse.Namespace) -> int:
    directories = [Path(text.removeprefix("out=")).expanduser().resolve() for text in args.directories]
    experiments = {directory: read_report_settings(directory) for directory in directories}
    require(len(experiments) > 1, f"compare needs two or more experiments, and got only {directories[0]}.")
    tables = build_comparison(experiments)
    page = write_comparison(args.to.expanduser(), tables)
    print(*map(format_markdown, tables), f"Done: {page}", sep="\n")
    return 0
