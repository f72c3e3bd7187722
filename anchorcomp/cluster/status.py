"""Formats task states for `anchorcomp status`, and follows them for `--wait`."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from anchorcomp.cluster.state import QueueSnapshot, TaskState, TaskStatus
from anchorcomp.cluster.task_files import format_task, read_attempts
from anchorcomp.config.settings import Settings
from anchorcomp.config.sweep import is_derived_name
from anchorcomp.stages import plan
from anchorcomp.stages.task import Step, Task
from anchorcomp.utils.errors import UserError, require

MIN_POLL_SECONDS = 0.5
MAX_POLL_SECONDS = 30


def print_status(settings: Settings) -> bool:
    """Print the state of every step of the experiment, and return whether any task has failed."""
    snapshot = QueueSnapshot(settings.output_directory)
    planned_steps, planning_error = _plan_available_steps(settings)
    steps = planned_steps + _list_unplanned_steps(planned_steps, snapshot, is_complete=not planning_error)
    steps.sort(key=lambda step: list(plan.STAGES).index(step.stage))
    print(settings.output_directory, format_steps(steps, snapshot), sep="\n")
    if planning_error:
        print(f"The remaining steps cannot be planned: {planning_error}")
    if snapshot.queue_error:
        print(f"Cannot read the queue: {snapshot.queue_error}")
    return any(snapshot.count_states(step)[TaskState.FAILED] for step in steps)


def wait_for_steps(output_directory: Path, steps: Sequence[Step]) -> None:
    """Print progress until `steps` are done. Raise UserError once no job or process can finish them."""
    printed_lines: dict[str, str] = {}
    start_time = time.monotonic()
    while True:
        snapshot = QueueSnapshot(output_directory)
        for step in steps:
            line = next(_format_step(step, snapshot))
            if line != printed_lines.get(step.name):
                printed_lines[step.name] = line
                print(line, file=sys.stderr, flush=True)
        steps = [step for step in steps if snapshot.list_unfinished_tasks(step)]
        states = {state for step in steps for state in snapshot.count_states(step)}
        if not states & {TaskState.RUNNING, TaskState.QUEUED, TaskState.UNKNOWN}:
            summary = format_steps(steps, snapshot)
            require(not steps, f"Some tasks did not finish. Run the same command to retry them.\n{summary}")
            return
        # The interval grows by one second per minute, to limit the load on the controller.
        time.sleep(min(MIN_POLL_SECONDS + (time.monotonic() - start_time) / 60, MAX_POLL_SECONDS))


def format_steps(steps: Sequence[Step], snapshot: QueueSnapshot) -> str:
    name_width = max((len(step.name) for step in steps), default=0)
    return "\n".join(line for step in steps for line in _format_step(step, snapshot, name_width))


def _format_step(step: Step, snapshot: QueueSnapshot, name_width: int = 0) -> Iterator[str]:
    """Yield a line for `step` and, if its shards differ, one per range of shards with the same status."""
    statuses = {task.shard: snapshot.get_status(task) for task in step.tasks}
    groups = [(status, list(shards)) for status, shards in groupby(statuses, statuses.__getitem__)]
    name = step.name.ljust(name_width)
    if len(groups) == 1:
        yield from _format_status(f"{name}  " + f"{len(statuses)} " * (len(statuses) > 1), groups[0][0])
        return
    counts = Counter(status.state for status in statuses.values())
    yield f"{name}  " + ", ".join(f"{counts[state]} {state}" for state in TaskState if counts[state])
    for status, shards in groups:
        shard_range = shards[0] if len(shards) == 1 else f"{shards[0]} to {shards[-1]}"
        yield from _format_status(f"  {shard_range}".ljust(name_width) + "  ", status)


def _format_status(prefix: str, status: TaskStatus) -> Iterator[str]:
    yield f"{prefix}{status}"
    if status.log_path:
        yield f"    log: {status.log_path}"


def _plan_available_steps(settings: Settings) -> tuple[list[Step], str]:
    """Return the longest prefix of the plan that can be computed, and the error that prevents the rest."""
    planning_error = ""
    for command in reversed(plan.COMMANDS):
        try:
            return plan.plan_experiment(settings, command), planning_error
        except (UserError, OSError) as error:
            planning_error = str(error)
    return [], planning_error


def _list_unplanned_steps(
    planned_steps: Sequence[Step], snapshot: QueueSnapshot, *, is_complete: bool
) -> list[Step]:
    """Return the tasks that were submitted or attempted but are missing from `planned_steps`.

    A task that was removed from a planned step, or from a sweep if the plan `is_complete`, is returned only
    while it is queued or running.
    """
    planned_names = {step.name for step in planned_steps}
    planned_shards = {(task.stage, task.shard) for step in planned_steps for task in step.tasks}

    def is_listed(task: Task, step_name: str) -> bool:
        is_removed = step_name in planned_names or (is_complete and is_derived_name(task.shard))
        is_planned = (task.stage, task.shard) in planned_shards
        return not is_planned and (not is_removed or snapshot.get_claim(task) is not None)

    entries: dict[tuple[str, str], tuple[str, Task]] = {}  # each shard's latest step name and task
    for spec in snapshot.specs:
        entries |= {(task.stage, task.shard): (spec.step, task) for task in spec.tasks}
    # `anchorcomp job` writes no spec, so only attempt files record its tasks.
    for files, attempt in read_attempts(snapshot.output_directory).items():
        task = Task(files.stage, files.shard, attempt.digest)
        step_name = task.stage if task.stage in planned_names else format_task(task)
        entries.setdefault((task.stage, task.shard), (step_name, task))
    tasks_by_step: dict[str, list[Task]] = defaultdict(list)
    for step_name, task in entries.values():
        if is_listed(task, step_name):
            tasks_by_step[step_name + " (earlier settings)" * (step_name in planned_names)].append(task)
    return [Step(name, tuple(tasks)) for name, tasks in tasks_by_step.items()]
