"""Times us against tuned peers, and writes ratios.csv. Needs no network.

    python -m benchmarks.speed --configs SD15_DIRECTORY [--experiment runs/mini]

A ratio is above 1 where we are faster. See docs/speed.md.
"""

import argparse
import math
import tempfile
from pathlib import Path

from anchorcomp.utils.errors import UserError
from anchorcomp.utils.hardware import describe_hardware
from benchmarks.speed.parts import PARTS, Benchmark
from benchmarks.speed.quality.experiment import Experiment
from benchmarks.speed.results import Ratio, ResultStore, format_ratio, write_ratios
from benchmarks.speed.workload import DTYPE, IS_GPU, Workload, uses_cpu_time

PAPER_SIZES, CPU_SIZES = ((768, 400), (1024, 536)), ((256, 128), (256, 128))  # for training and sampling
DEFAULT_PARTS = ("overhead", "lora", "race", "quality")
DEFAULT_BUDGETS, DEFAULT_TUNING_BUDGET = ((2, 8), 2) if IS_GPU else ((60, 240), 40)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--configs", type=Path, required=True, help="an SD 1.5 directory; it needs no weights")
    add("--experiment", type=Path, help="a finished one with `placed`, for the part `quality`")
    add("--only", nargs="+", choices=PARTS, help=f"these parts (default: {' '.join(DEFAULT_PARTS)})")
    add("--full-size", action="store_true", help="the paper's sizes for SD 1.5 on a CPU too")
    add("--repeats", type=int, default=10 if IS_GPU else 3, help="timed training steps or rounds")
    add("--budgets", nargs="+", type=float, default=DEFAULT_BUDGETS, help="seconds of training in `quality`")
    add("--tuning-budget", type=float, default=DEFAULT_TUNING_BUDGET, help="seconds for each learning rate")
    add(
        "--compile",
        choices=("none", "blocks", "cuda_graphs"),
        default="blocks" if IS_GPU else "none",
        help="for both sides of `lora` and `pipelines` (default: blocks on a GPU, otherwise none)",
    )
    add("--out", type=Path, default=Path("runs/bench"))
    add("--resume", action="store_true", help="reuse the measurements in --out; delete those to repeat")
    args = parser.parse_args()
    if not (args.configs / "model_index.json").is_file():
        parser.error(
            f"{args.configs} has no model_index.json. Give --configs a Stable Diffusion 1.5 directory."
        )
    if not all(0 < value < math.inf for value in (args.repeats, *args.budgets, args.tuning_budget)):
        parser.error("--repeats, --budgets and --tuning-budget must be positive numbers.")
    args.only = args.only or [name for name in DEFAULT_PARTS if args.experiment or name != "quality"]
    if "quality" in args.only:
        if not args.experiment:
            parser.error("The part `quality` needs --experiment, such as a finished preset=mini.")
        try:
            Experiment(args.experiment)
        except UserError as error:
            parser.error(str(error))
    return args


def main() -> None:
    args = parse_arguments()
    sizes = PAPER_SIZES if IS_GPU or args.full_size else CPU_SIZES
    clock = "CPU" if uses_cpu_time() else "wall"
    print(f"{describe_hardware()}, {DTYPE}, {clock} time, compile={args.compile}")
    print(f"SD 1.5 trains at {sizes[0]} and samples at {sizes[1]}", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    rows: list[Ratio] = []
    with tempfile.TemporaryDirectory() as directory:
        workload = Workload(
            Path(directory, "base"), Path(directory), *sizes, 4 if IS_GPU else 1, args.repeats, args.compile
        )
        store = ResultStore(args.out.resolve(), should_resume=args.resume)
        benchmark = Benchmark(
            args.configs, args.experiment, sorted(args.budgets), args.tuning_budget, workload, store
        )
        for name in dict.fromkeys(args.only):
            for row in PARTS[name](benchmark):
                rows.append(row)
                write_ratios(args.out / "ratios.csv", rows)  # a timeout keeps the finished rows
    print("", *map(format_ratio, rows), sep="\n")


if __name__ == "__main__":
    main()
