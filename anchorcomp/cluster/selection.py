"""Selects the tasks that a command has to start."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from anchorcomp.cluster.state import QueueSnapshot
from anchorcomp.cluster.task_files import format_task
from anchorcomp.config.settings import Settings
from anchorcomp.stages import plan
from anchorcomp.stages.task import Step, Task
from anchorcomp.utils.errors import UserError

CONFLICT_ADVICE = "Wait for it, stop it with `anchorcomp cancel`, or use another out=."


@dataclass(frozen=True)
class PendingStep:
    """A step with unfinished tasks."""

    step: Step
    new_tasks: list[Task]  # to be started by this command
    claimed_tasks: list[Task]  # already queued or running


def list_command_stages(settings: Settings, command: str) -> list[str]:
    """Return the stages that `command` may start."""
    commands = list(plan.COMMANDS) if command == "all" else [command]
    if command == "train" and settings.scenes.count:
        commands.append("extract")  # rendered scenes need no review between extraction and training
    return [stage for name in commands for stage in plan.COMMANDS[name]]


def select_pending_steps(
    steps: Sequence[Step], stages: Collection[str], snapshot: QueueSnapshot, settings_arguments: str
) -> list[PendingStep]:
    """Return the unfinished steps of `stages` and their unfinished dependencies, in execution order.

    Raises UserError if a dependency outside `stages` is neither done nor claimed. The command that the error
    suggests repeats `settings_arguments`.
    """
    required_names = {step.name for step in steps if step.stage in stages}
    pending_steps: list[PendingStep] = []
    for step in reversed(steps):
        if step.name not in required_names:
            continue
        _reject_conflicting_claims(step, snapshot)
        if unfinished_tasks := snapshot.list_unfinished_tasks(step):
            new_tasks = [task for task in unfinished_tasks if not snapshot.get_claim(task)]
            claimed_tasks = [task for task in unfinished_tasks if snapshot.get_claim(task)]
            pending_steps.insert(0, PendingStep(step, new_tasks, claimed_tasks))
            required_names.update(dependency.name for dependency in step.needs)
    missing = [pending for pending in pending_steps if pending.new_tasks and pending.step.stage not in stages]
    if missing:
        missing_stages = {pending.step.stage for pending in missing}
        commands = [name for name, members in plan.COMMANDS.items() if missing_stages & set(members)]
        command_lines = "".join(f"\n  anchorcomp {name} {settings_arguments}".rstrip() for name in commands)
        status = snapshot.get_status(missing[0].new_tasks[0])
        raise UserError(
            f"This needs {missing[0].step.name} ({status}). "
            f"Use `anchorcomp all`, or first run:{command_lines}"
        )
    _reject_overwriting_active_inputs(pending_steps, snapshot)
    return pending_steps


def _reject_overwriting_active_inputs(pending_steps: Sequence[PendingStep], snapshot: QueueSnapshot) -> None:
    new_digests = {
        (task.stage, task.shard): task.digest for pending in pending_steps for task in pending.new_tasks
    }
    for spec in snapshot.list_unfinished_specs():
        for task in spec.inputs:
            if new_digests.get((task.stage, task.shard), task.digest) != task.digest:
                raise UserError(
                    f"{spec.step} is queued or running, and needs {format_task(task)} with its previous "
                    f"settings and inputs. {CONFLICT_ADVICE}"
                )


def _reject_conflicting_claims(step: Step, snapshot: QueueSnapshot) -> None:
    for task in step.tasks:
        claim = snapshot.get_claim(task)
        if claim and claim.digest != task.digest:
            raise UserError(
                f"{format_task(task)} is queued or running with other settings or inputs ({claim.owner}). "
                f"{CONFLICT_ADVICE}"
            )
