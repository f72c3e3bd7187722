"""`anchorcomp study`: writes the page for raters, and merges their responses into the report."""

__lazy_modules__ = [
    "anchorcomp.cluster.launch",
    "anchorcomp.config.settings",
    "anchorcomp.stages.outputs",
    "anchorcomp.stages.plan",
    "anchorcomp.stages.task",
    "anchorcomp.study.key",
    "anchorcomp.study.merge",
    "anchorcomp.study.page",
]

import argparse
import shlex
from pathlib import Path

from anchorcomp.cli.arguments import load_experiment
from anchorcomp.cluster.launch import Launch, LaunchOptions
from anchorcomp.config.settings import Settings
from anchorcomp.data.cells import replace_surrogates
from anchorcomp.stages.outputs import create_ledger
from anchorcomp.stages.plan import plan_experiment
from anchorcomp.stages.task import Task
from anchorcomp.study.key import get_private_directory
from anchorcomp.study.merge import merge_responses
from anchorcomp.study.page import write_study
from anchorcomp.utils.errors import UserError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["write", "merge"], help="write the page, or merge returned files")
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="PATH | key=value",
        help="out=DIR names the experiment; variant= and category= select the models that write compares",
    )
    group = parser.add_argument_group("write")
    group.add_argument("--pairs", type=int, metavar="N", help="up to 200 (default: 40, or all if fewer)")
    group.add_argument("--seed", type=int, default=0, help="selects the pairs (default: 0)")
    group.add_argument(
        "--suite",
        default="",
        help="a suite of results.csv, such as table3 (default: the condition's main one)",
    )


def run_command(args: argparse.Namespace) -> int:
    args.settings = [text for text in args.arguments if "=" in text and not Path(text).exists()]
    paths = [Path(text) for text in args.arguments if text not in args.settings]
    if args.action == "merge":
        for setting in args.settings:
            require(
                setting.partition("=")[0].strip().lower() in ("out", "preset"),
                f"{setting} is not a file, and merge takes no setting but out= and preset=, because it "
                "reports on the experiment unchanged.",
            )
        _run_merge(load_experiment(args), paths, shlex.join(args.settings))
    elif paths:
        raise UserError(f"write takes no files. If {paths[0]} is the experiment, give it as out={paths[0]}.")
    else:
        _run_write(load_experiment(args), args)
    return 0


def _run_write(settings: Settings, args: argparse.Namespace) -> None:
    output_directory = settings.output_directory
    for step in plan_experiment(settings, "generate"):
        require(
            step.stage not in ("annotate", "generate")
            or all(task.is_done(output_directory) for task in step.tasks),
            f"{step.name} is not done for these settings, and answers about regenerated images do not "
            "count. Run `anchorcomp all` first, or exclude the model with variant= or category=.",
        )
    create_ledger(output_directory)
    study, page = write_study(settings, pair_count=args.pairs, seed=args.seed, suite=args.suite)
    print(
        f"Study {study.id}: {len(study.pairs)} pairs from {', '.join(study.models)}.",
        f"Send this one file ({page.stat().st_size / 1e6:.1f} MB): {page}",
        f"Do not send the key: {get_private_directory(output_directory, study.id)}",
        f"To merge the answers: anchorcomp study merge PATH... {shlex.quote(f'out={output_directory}')}",
        sep="\n",
    )


def _run_merge(settings: Settings, paths: list[Path], setting_arguments: str) -> None:
    output_directory = settings.output_directory
    create_ledger(output_directory)
    results = merge_responses(output_directory, paths)
    for result in results:
        print(replace_surrogates(f"{result.status:9}{result.path}: {result.message}"), flush=True)
    require(
        not paths or any(result.is_accepted for result in results),
        f"No file has answers to a study in {output_directory}.",
    )
    Task("report", "report", "").get_stamp_path(output_directory).unlink(missing_ok=True)
    try:
        Launch(
            settings, "report", LaunchOptions(local=True, settings_arguments=setting_arguments)
        ).run_steps()
    except UserError as error:
        raise UserError(f"The answers are stored, and the next report will show them. {error}") from error
    print(f"Done: {output_directory / 'report/index.html'}")
