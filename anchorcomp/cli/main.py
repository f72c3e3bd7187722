"""The `anchorcomp` entry point. It imports only the module of the requested command."""

__lazy_modules__ = ["importlib.metadata"]

import argparse
import atexit
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from anchorcomp.utils.errors import Interrupted, UserError, suggest_name

# command -> (the module in anchorcomp.cli that implements it, its summary)
COMMANDS = {
    "extract": ("experiment", "detect the anchor of every photo"),
    "train": ("experiment", "train an adapter for each category and variant"),
    "generate": ("experiment", "generate images for each target composition"),
    "evaluate": ("experiment", "score the generated images"),
    "report": ("experiment", "write the tables and the HTML report"),
    "all": ("experiment", "run all five stages, skipping the tasks that are done"),
    "status": ("experiment", "show which tasks are done, running, queued or failed"),
    "cancel": ("experiment", "stop this experiment's jobs"),
    "prefetch": ("experiment", "download the weights that offline nodes will need"),
    "doctor": ("experiment", "check versions, photos, weights, storage, partitions and GPUs"),
    "job": ("experiment", "run a stage's tasks in this process, as the scripts in jobs/ do"),
    "export": ("export", "write a validated training step as an adapter"),
    "compare": ("compare", "write one report over several experiments"),
    "requests": ("requests", "print the evaluation's prompts, seeds and targets as CSV, for other methods"),
    "settings": ("settings", "print every setting with its value, source and meaning"),
    "measure": ("measure", "print the anchors of images as CSV"),
    "fit": ("fit", "train a horizon adapter in minutes, from a few photos or none"),
    "push": ("push", "upload an adapter and its model card to the Hugging Face Hub"),
    "draw": ("draw", "generate an image with a requested composition"),
    "studio": ("studio", "compose images in the browser"),
    "study": ("study", "write a blind study's page, or merge its responses into the report"),
}
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: the same command resumes


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `arguments`, by default that of this process."""
    exit_codes: list[int] = []
    if arguments is None and sys.argv[1:2] == ["draw"]:
        atexit.register(_skip_teardown, exit_codes)  # runs after the libraries' handlers
    try:
        exit_codes.append(_dispatch_command(sys.argv[1:] if arguments is None else arguments))
        sys.exit(exit_codes[0])
    except (UserError, OSError) as error:  # OSError: a full disk or missing permissions
        sys.exit(f"anchorcomp: {error}")
    except (Interrupted, KeyboardInterrupt) as interruption:
        print(f"anchorcomp: {str(interruption) or 'Stopped.'}", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)


def _skip_teardown(exit_codes: Sequence[int]) -> None:
    """End the process of a command that returned. Freeing torch's modules takes longer than a small image."""
    if exit_codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_codes[0])


def _dispatch_command(arguments: Sequence[str]) -> int:
    command_list = "\n".join(f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items())
    main_parser = argparse.ArgumentParser(
        prog="anchorcomp",
        usage="anchorcomp COMMAND [options] [key=value ...]",
        description=f"Composition control for diffusion models.\n\ncommands:\n{command_list}",
        epilog="`anchorcomp COMMAND --help` lists a command's options. Try: anchorcomp all preset=demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    main_parser.add_argument("command", nargs="?", default="", help=argparse.SUPPRESS)
    main_parser.add_argument("--version", action="store_true", help="print the version and exit")
    main_args = main_parser.parse_args(arguments[:1] or ["--help"])
    if main_args.version:
        print(f"anchorcomp {version('anchorcomp')}")
        return 0
    command = main_args.command
    if command not in COMMANDS:
        main_parser.error(f"{command} is not a command. {suggest_name(command, COMMANDS)}")
    module_name, summary = COMMANDS[command]
    module = import_module(f"anchorcomp.cli.{module_name}")
    parser = argparse.ArgumentParser(prog=f"anchorcomp {command}", description=summary, allow_abbrev=False)
    parser.set_defaults(command=command)
    module.add_arguments(parser)
    return int(module.run_command(parser.parse_intermixed_args(arguments[1:])))
