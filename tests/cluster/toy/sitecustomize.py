"""Replaces the real stages with toy ones, in every interpreter that has this directory on PYTHONPATH.

A test injects a fault with a file `<stage>-<shard>.<fault>` next to the output directory, and reads what
ran from `events.jsonl` there.
"""

import json
import os
import resource
import signal
import time

from anchorcomp.stages import plan
from anchorcomp.stages.task import Step, Task
from anchorcomp.utils.errors import Interrupted, require
from anchorcomp.utils.io import compute_digest, write_text

RECORDED_SUFFIXES = ("_THREADS", "_CACHE_DIR", "_OFFLINE", "WORLD_SIZE")
RECORDED_VARIABLES = ("SLURM_JOB_PARTITION", "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "FROM_SETUP")
SAVE_SECONDS = 1.5  # long enough for a premature requeue or kill to interrupt the save


def plan_toy_experiment(settings, command="all"):
    def create_step(stage, shards, *dependencies, name="", parameters=None):
        digest = compute_digest(parameters, [dependency.digest for dependency in dependencies])
        tasks = tuple(Task(stage, shard, compute_digest(digest, shard)) for shard in shards)
        return Step(name or stage, tasks, dependencies, gpu=stage in ("train", "generate"))

    require(not (settings.output_directory.parent / "plan.fail").exists(), "The photos are missing.")
    extract = create_step("extract", ["0", "1", "2"], parameters=settings.extract.shard_size)
    anchors = create_step("anchors", ["anchors"], extract)
    train_steps = [
        create_step("train", [category], anchors, name=f"train {category}", parameters=settings.train.steps)
        for category in settings.category
    ]
    steps = [extract, anchors, *train_steps, create_step("generate", ["0", "1"], *train_steps)]
    last_index = list(plan.COMMANDS).index(command) if command != "all" else len(plan.COMMANDS)
    stages = {stage for members in list(plan.COMMANDS.values())[: last_index + 1] for stage in members}
    return [step for step in steps if step.stage in stages]


def run_toy_stage(settings, task, context):
    name, control_directory = f"{task.stage}-{task.shard}", settings.output_directory.parent
    rank = int(os.environ.get("RANK", "0"))
    received_signals = []
    if task.stage == "train":
        for signal_number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(signal_number, lambda number, _: received_signals.append(number))

    def has_fault(fault):
        return (control_directory / f"{name}.{fault}").exists()

    def record_event(event):
        variables = [*RECORDED_VARIABLES, *(key for key in os.environ if key.endswith(RECORDED_SUFFIXES))]
        row = {"task": name, "event": event, "pid": os.getpid(), "rank": rank, "cpus": context.cpus}
        row |= {"steps": settings.train.steps, **{key: os.environ.get(key) for key in variables}}
        with (control_directory / "events.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    output_path = settings.output_directory / f"{name}.txt"
    context.progress.interval_seconds = 0
    context.progress("steps", 3, 10, loss=0.25)
    record_event("started")
    if has_fault("fail") or has_fault(f"fail{rank}"):
        output_path.write_text("incomplete")
        raise ValueError(f"{name} raised on rank {rank}")
    if has_fault("crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if has_fault("full"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    while has_fault("block"):
        if received_signals:
            time.sleep(SAVE_SECONDS)
            record_event("saved")
            raise Interrupted("saved")
        time.sleep(0.05)
    if rank == 0:
        write_text(output_path, task.digest)
    return [output_path]


plan.plan_experiment, plan.run_stage = plan_toy_experiment, run_toy_stage
plan.check_tasks = lambda settings, tasks: None
