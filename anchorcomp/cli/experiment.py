"""The commands that operate on an experiment: the stages, status, cancel, prefetch, doctor and job."""

__lazy_modules__ = [
    "anchorcomp.cluster.cleanup",
    "anchorcomp.cluster.diagnostics",
    "anchorcomp.cluster.launch",
    "anchorcomp.cluster.local",
    "anchorcomp.cluster.status",
    "anchorcomp.cluster.weights",
    "anchorcomp.config.loader",
    "anchorcomp.stages.plan",
    "huggingface_hub.constants",
]

import argparse
import re
import shlex

from huggingface_hub.constants import HF_HUB_CACHE

from anchorcomp.cli.arguments import add_settings, load_experiment
from anchorcomp.cluster.cleanup import cancel_experiment
from anchorcomp.cluster.diagnostics import Diagnostics, Severity
from anchorcomp.cluster.launch import Launch, LaunchOptions
from anchorcomp.cluster.local import run_manual_job
from anchorcomp.cluster.status import print_status
from anchorcomp.cluster.weights import fetch_all_weights
from anchorcomp.config.loader import load_settings
from anchorcomp.stages.plan import COMMANDS
from anchorcomp.utils.errors import require_choice

# stage command -> its main output, relative to out=
STAGE_RESULTS = {
    "extract": "audit.html",
    "train": "adapters",
    "generate": "",
    "evaluate": "",
    "report": "report/index.html",
    "all": "report/index.html",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of the command that `parser` has as its default `command`."""
    command, add_argument = parser.get_default("command"), parser.add_argument
    if command == "job":
        add_argument("stage_command", metavar="COMMAND", help="extract, train, generate, evaluate or report")
        add_argument("--stage", help="run only this stage of the command, such as encode for train")
        add_argument(
            "--part",
            type=_parse_part,
            default=(0, 1),
            metavar="I/N",
            help="run only every Nth task, starting at index I (from 0)",
        )
    add_settings(parser)
    if command in (*STAGE_RESULTS, "doctor"):
        add_argument("--partition", "-p", default="", help="for every job; overrides the site profile")
    if command in STAGE_RESULTS:
        add_argument("--local", action="store_true", help="run on this machine, even if it has Slurm")
        add_argument("--dry-run", action="store_true", help="print the job graph and scripts; write nothing")
        add_argument("--wait", action="store_true", help="show the progress of submitted jobs until they end")
    if command == "doctor":
        add_argument("--gpu", action="store_true", help="test a compute node's GPU in a short job")


def run_command(args: argparse.Namespace) -> int:
    """Run `args.command` and return its exit code."""
    handlers = {
        "status": _run_status,
        "cancel": _run_cancel,
        "prefetch": _run_prefetch,
        "doctor": _run_doctor,
        "job": _run_job,
    }
    return handlers.get(args.command, _run_stages)(args)


def _run_stages(args: argparse.Namespace) -> int:
    settings = load_settings(args.settings)
    options = LaunchOptions(
        partition=args.partition,
        local=args.local,
        dry_run=args.dry_run,
        wait=args.wait,
        settings_arguments=shlex.join(args.settings),
    )
    launch = Launch(settings, args.command, options)
    if args.dry_run:
        launch.print_plan()
    elif launch.run_steps():
        print(f"Done: {settings.output_directory / STAGE_RESULTS[args.command]}")
    else:
        print(
            f"Follow the progress with: anchorcomp status {shlex.quote(f'out={settings.output_directory}')}"
        )
    return 0


def _run_status(args: argparse.Namespace) -> int:
    has_failures = print_status(load_experiment(args))
    return int(has_failures)


def _run_cancel(args: argparse.Namespace) -> int:
    stopped_names = cancel_experiment(load_experiment(args).output_directory)
    print(f"Stopped {', '.join(stopped_names)}." if stopped_names else "Nothing is queued or running.")
    return 0


def _run_prefetch(args: argparse.Namespace) -> int:
    fetch_all_weights(load_settings(args.settings))
    print(f"The weights are ready. Jobs must be able to read the cache in {HF_HUB_CACHE}; HF_HOME moves it.")
    return 0


def _run_doctor(args: argparse.Namespace) -> int:
    diagnostics = Diagnostics(load_settings(args.settings), args.partition, probe_gpu=args.gpu)
    has_problems = False
    for topic, severity, message in diagnostics.run_checks():
        print(f"{severity:8} {topic:9} {message}", flush=True)
        has_problems |= severity == Severity.PROBLEM
    return int(has_problems)


def _run_job(args: argparse.Namespace) -> int:
    require_choice("COMMAND", args.stage_command, COMMANDS)
    if args.stage:
        require_choice("--stage", args.stage, COMMANDS[args.stage_command])
    run_manual_job(load_settings(args.settings), args.stage_command, args.stage, *args.part)
    return 0


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not I/N with I from 0 to N-1, as in 0/4")
    return int(match[1]), int(match[2])
