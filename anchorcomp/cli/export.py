"""`anchorcomp export`: writes a validated training step as an adapter."""

__lazy_modules__ = [
    "anchorcomp.report.model_card",
    "anchorcomp.steering.serialization",
    "anchorcomp.training.export",
    "anchorcomp.utils.ledger",
]

import argparse
import os
from pathlib import Path

from anchorcomp.cli.arguments import add_settings, load_experiment
from anchorcomp.report.model_card import write_model_card
from anchorcomp.steering.serialization import read_adapter_config
from anchorcomp.training.export import export_adapter
from anchorcomp.utils.errors import require, require_choice
from anchorcomp.utils.ledger import find_ledger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--step", type=int, metavar="N", help="a validated step; default: the one kept")
    parser.add_argument("--to", type=Path, required=True, metavar="ADAPTER", help="a new directory")
    parser.add_argument(
        "--model", metavar="NAME", help="a directory in OUT/adapters; needed if several models are trained"
    )


def run_command(args: argparse.Namespace) -> int:
    settings = load_experiment(args)
    adapters = settings.output_directory / "adapters"
    available = sorted(path.parent.name for path in adapters.glob("[!.]*/adapter.json"))
    require(bool(available), f"{adapters} has no adapter. Run `anchorcomp train` first.")
    models = {model.name: model for model in settings.models if settings.variants[model.variant].is_trained}
    require(
        bool(args.model) or len(models) == 1, f"Select the model with --model, from: {', '.join(available)}."
    )
    name = args.model or next(iter(models))
    require_choice("--model", name, available)
    source, sampler = adapters / name, None
    if model := models.get(name):  # its run may be another model's
        source = settings.get_adapter_directory(settings.get_trained_model(model))
        sampler = settings.variants[model.variant].sampler
    destination = args.to.expanduser().resolve()
    require(
        not os.path.lexists(destination) or (destination.is_dir() and not any(destination.iterdir())),
        f"--to {args.to} already exists. Name a new or empty directory.",
    )
    require(
        find_ledger(destination) is None,
        f"--to {args.to} is among an experiment's outputs, which later runs replace. Name another directory.",
    )
    step = read_adapter_config(adapters / name).step if args.step is None else args.step
    export_adapter(source, destination, step=step, sampler=sampler)
    write_model_card(destination)
    print(f"Wrote step {step} of {name} to {destination}")
    return 0
