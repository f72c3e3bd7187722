"""Executes a stage command: plans its steps, validates them, and submits them or runs them locally."""

import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anchorcomp.cluster import slurm
from anchorcomp.cluster.cleanup import remove_partial_files
from anchorcomp.cluster.local import LocalExecutor, require_single_node
from anchorcomp.cluster.locks import acquire_launch_lock
from anchorcomp.cluster.resources import SlurmTarget
from anchorcomp.cluster.selection import PendingStep, list_command_stages, select_pending_steps
from anchorcomp.cluster.state import QueueSnapshot
from anchorcomp.cluster.status import wait_for_steps
from anchorcomp.cluster.submission import JobSubmitter, StaleSnapshotError
from anchorcomp.cluster.weights import fetch_required_weights, warn_about_missing_weights
from anchorcomp.config.loader import save_settings
from anchorcomp.config.settings import SMALL, Settings
from anchorcomp.stages import plan
from anchorcomp.stages.outputs import prepare_output_directory
from anchorcomp.utils.errors import Interrupted, UserError

DRAIN_TIMEOUT_SECONDS = 60  # how long to wait for exiting jobs to leave the queue
DRAIN_POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    partition: str = ""
    local: bool = False
    dry_run: bool = False
    wait: bool = False
    settings_arguments: str = ""  # the key=value arguments as typed, for the commands that errors suggest


class Launch:
    """One invocation of a stage command, such as `anchorcomp train`."""

    def __init__(self, settings: Settings, command: str, options: LaunchOptions) -> None:
        self.settings, self.options, self.output_directory = settings, options, settings.output_directory
        target = SlurmTarget.from_settings(settings, options.partition)
        self.steps = plan.plan_experiment(settings, command)
        self.stages = list_command_stages(settings, command)
        if not options.local:
            target = _discover_cluster(settings, target)
        self.uses_slurm = bool(target.node_groups)
        self.submitter = JobSubmitter(settings, target)

    def print_plan(self) -> None:
        """Print the job graph and the batch scripts, and write nothing."""
        snapshot, pending_steps = self._select_and_validate()
        print(*self._format_graph(pending_steps), sep="\n")
        if not self.options.local:
            print(*self.submitter.submit_steps(pending_steps, snapshot, dry_run=True), sep="\n")

    def run_steps(self) -> bool:
        """Submit or run the unfinished tasks. Return False if jobs are still queued or running."""
        if not self.output_directory.exists():  # a rejected command must not create it
            self._select_and_validate()
        with acquire_launch_lock(self.output_directory):
            snapshot, pending_steps = self._select_and_validate()
            if prepare_output_directory(self.settings):
                snapshot, pending_steps = self._select_and_validate()
            save_settings(self.settings)
            if any(pending.new_tasks and pending.step.stage == "evaluate" for pending in pending_steps):
                warn_about_missing_weights(self.settings)
            remove_partial_files(snapshot)
            if self.uses_slurm:
                self._submit_steps(snapshot, pending_steps)
            else:
                executor = LocalExecutor(self.settings, pending_steps)
        if not pending_steps:
            print("Nothing to do: all tasks are done.")
        elif not self.uses_slurm:
            executor.run_steps()
        elif self.options.wait:
            try:
                wait_for_steps(self.output_directory, [pending.step for pending in pending_steps])
            except KeyboardInterrupt as interruption:
                command = shlex.join(["anchorcomp", "cancel", f"out={self.output_directory}"])
                message = f"Stopped waiting. The jobs continue; to cancel them, run: {command}"
                raise Interrupted(message) from interruption
        else:
            return False
        return True

    def _select_and_validate(self) -> tuple[QueueSnapshot, list[PendingStep]]:
        snapshot = self._take_stable_snapshot()
        pending_steps = select_pending_steps(
            self.steps, self.stages, snapshot, self.options.settings_arguments
        )
        new_steps = [pending.step for pending in pending_steps if pending.new_tasks]
        if self.uses_slurm:
            self.submitter.validate_steps(pending_steps, snapshot)
        elif not self.options.dry_run:
            require_single_node(self.settings, new_steps)
        if not self.options.dry_run:
            fetch_required_weights(self.settings, {step.stage for step in new_steps})
        plan.check_tasks(self.settings, [task for pending in pending_steps for task in pending.new_tasks])
        return snapshot, pending_steps

    def _take_stable_snapshot(self) -> QueueSnapshot:
        """Wait for exiting jobs, which may either be requeued or leave their task unfinished."""
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
        while True:
            snapshot = QueueSnapshot(self.output_directory, query_slurm=self.uses_slurm or self.options.local)
            if not snapshot.has_exiting_jobs() or time.monotonic() > deadline:
                return snapshot
            time.sleep(DRAIN_POLL_SECONDS)

    def _submit_steps(self, snapshot: QueueSnapshot, pending_steps: Sequence[PendingStep]) -> None:
        try:
            for message in self.submitter.submit_steps(pending_steps, snapshot):
                print(message, flush=True)
        except StaleSnapshotError:
            self._submit_steps(*self._select_and_validate())

    def _format_graph(self, pending_steps: Sequence[PendingStep]) -> Iterator[str]:
        pending_by_name = {pending.step.name: pending for pending in pending_steps}
        steps = [step for step in self.steps if step.stage in self.stages or step.name in pending_by_name]
        name_width = max((len(step.name) for step in steps), default=0)
        for step in steps:
            pending = pending_by_name.get(step.name, PendingStep(step, [], []))
            counts = {"to run": len(pending.new_tasks), "queued or running": len(pending.claimed_tasks)}
            counts["done"] = len(step.tasks) - sum(counts.values())
            fields = [", ".join(f"{count} {state}" for state, count in counts.items() if count)]
            dependency_names = [need.name for need in step.needs if need.name in pending_by_name]
            if pending.new_tasks and dependency_names:
                fields.append(f"after {', '.join(dependency_names)}")
            if pending.new_tasks and self.uses_slurm:
                fields.append(self.submitter.get_request(step).summary)
            yield f"{step.name:{name_width}}  {'; '.join(fields)}"


def _discover_cluster(settings: Settings, target: SlurmTarget) -> SlurmTarget:
    """Return `target` with its node groups, or unchanged if the stages should run on this machine."""
    try:
        return target.query_nodes()
    except slurm.SlurmError as error:
        # On a login node whose controller is restarting, only the small base is harmless to train.
        if not isinstance(error, slurm.SlurmUnavailableError) and settings.base != SMALL:
            raise UserError(f"Cannot query Slurm ({error}). Try again later, or add --local.") from error
        print(f"{error}, so the stages run on this machine.", file=sys.stderr)
        return target
