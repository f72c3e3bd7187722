"""Runs tasks on this machine: as a local run, or inside a job or launcher that the user started."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from anchorcomp.cluster.environment import isolate_kernel_caches
from anchorcomp.cluster.job_spec import JobSpec, create_job_spec, list_inputs
from anchorcomp.cluster.locks import acquire_launch_lock, acquire_lock
from anchorcomp.cluster.processes import ProcessTopology, diagnose_failure, run_workers
from anchorcomp.cluster.runner import TaskFailedError, TaskInterruptedError, require_inputs, run_task
from anchorcomp.cluster.selection import PendingStep, list_command_stages
from anchorcomp.cluster.signals import interrupt_on_signals, record_signals
from anchorcomp.cluster.status import wait_for_steps
from anchorcomp.cluster.task_files import TaskFiles
from anchorcomp.cluster.weights import fetch_required_weights
from anchorcomp.config.loader import save_settings
from anchorcomp.config.settings import Settings
from anchorcomp.stages import plan
from anchorcomp.stages.outputs import prepare_output_directory
from anchorcomp.stages.task import Step
from anchorcomp.utils.errors import Interrupted, UserError, require

SINGLE_PROCESS_STAGES = ("base", "segmenter")  # they train, but never with several ranks


def require_single_node(settings: Settings, steps: Sequence[Step]) -> None:
    require(
        all(ProcessTopology.from_settings(settings, step.stage).node_count == 1 for step in steps),
        f"train.nodes={settings.train.nodes} needs Slurm. For a local run, set train.nodes=1 and use "
        "train.processes.",
    )


class LocalExecutor:
    """Runs pending steps sequentially, in this process unless a task needs several ranks."""

    def __init__(self, settings: Settings, pending_steps: Sequence[PendingStep]) -> None:
        """Claim the new tasks of `pending_steps`, so that other commands see them as queued."""
        self.settings, self.pending_steps = settings, pending_steps
        self._specs: dict[str, JobSpec] = {}
        self._locks = {pending.step.name: ExitStack() for pending in pending_steps}
        for pending in pending_steps:
            if pending.new_tasks:
                spec = create_job_spec(settings, pending.step, pending.new_tasks, local=True)
                self._specs[pending.step.name] = spec
                self._locks[pending.step.name].enter_context(acquire_lock(spec.lock_path))
                spec.write_files()

    def run_steps(self) -> None:
        """Run all steps. As on a cluster, a failure skips only the steps that depend on it."""
        incomplete_names: set[str] = set()
        errors = []
        with ExitStack() as stack, isolate_kernel_caches(), interrupt_on_signals():
            for lock in self._locks.values():
                stack.push(lock)
            for pending in self.pending_steps:
                step = pending.step
                with self._locks[step.name]:
                    if any(dependency.name in incomplete_names for dependency in step.needs):
                        incomplete_names.add(step.name)
                        continue
                    try:
                        self._run_step(pending)
                    except UserError as error:
                        incomplete_names.add(step.name)
                        errors.append(str(error))
                        print(f"[{step.name}] failed", file=sys.stderr)
        require(not errors, "\n".join(errors))

    def _run_step(self, pending: PendingStep) -> None:
        output_directory = self.settings.output_directory
        if spec := self._specs.get(pending.step.name):
            errors = []
            for task_index in range(len(spec.tasks)):
                try:
                    self._run_task(spec, task_index)
                except TaskFailedError as error:
                    if pending.step.stage != "train":
                        raise
                    errors.append(str(error))  # the other models of a sweep still train
            require(not errors, "\n".join(errors))
        if pending.claimed_tasks:
            wait_for_steps(output_directory, [Step(pending.step.name, tuple(pending.claimed_tasks))])

    def _run_task(self, spec: JobSpec, task_index: int) -> None:
        task, output_directory = spec.tasks[task_index], self.settings.output_directory
        topology = ProcessTopology.from_settings(self.settings, task.stage)
        if topology.world_size == 1:
            run_task(self.settings, task, spec.inputs, spec.name)
            return
        with record_signals() as received_signals:
            exit_code = run_workers(spec, task_index, topology, received_signals)
        if received_signals:
            raise TaskInterruptedError(task)
        if not task.is_done(output_directory):
            log_path = TaskFiles.from_task(output_directory, task).log_path
            raise TaskFailedError(task, diagnose_failure(spec, task_index, exit_code), log_path)


def run_manual_job(
    settings: Settings, command: str, stage: str | None = None, part_index: int = 0, part_count: int = 1
) -> None:
    """Run every `part_count`-th task of `stage`, or of all stages of `command`, starting at `part_index`."""
    output_directory = settings.output_directory
    stages = [stage] if stage else list_command_stages(settings, command)
    steps = [step for step in plan.plan_experiment(settings, command) if step.stage in stages]
    assigned = [(step, task) for step in steps for task in step.tasks][part_index::part_count]
    unfinished = [(step, task) for step, task in assigned if not task.is_done(output_directory)]
    unfinished_stages = {task.stage for _, task in unfinished}
    for step in {step.name: step for step, _ in unfinished}.values():
        require_inputs(output_directory, [task for task in list_inputs(step) if task.stage not in stages])
    for single_stage in SINGLE_PROCESS_STAGES:
        require(  # the ranks would deadlock: one holds the task lock and waits for the others to connect
            single_stage not in unfinished_stages or int(os.environ.get("WORLD_SIZE", "1")) == 1,
            f"The {single_stage} trains in one process. "
            f"First run `python jobs/train.py --stage {single_stage}` without accelerate.",
        )
    fetch_required_weights(settings, unfinished_stages)
    plan.check_tasks(settings, [task for _, task in unfinished])
    with acquire_launch_lock(output_directory):
        prepare_output_directory(settings)
        save_settings(settings)
    try:
        with isolate_kernel_caches(), interrupt_on_signals():
            for step, task in unfinished:
                run_task(settings, task, list_inputs(step))
    except (Interrupted, KeyboardInterrupt):
        # Other ranks exit with code 0, or the launcher would kill rank 0 while it saves.
        if os.environ.get("RANK", "0") == "0":
            raise
