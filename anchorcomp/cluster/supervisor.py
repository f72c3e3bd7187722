"""`python -m anchorcomp.cluster.supervisor SPEC_PATH MAX_REQUEUES`: what srun starts on each node of a job.

It runs the workers, and at the time limit requeues the job after they have saved. submitit's handler would
requeue before that.
"""

import os
import signal
import sys
from collections.abc import Set
from pathlib import Path
from typing import NoReturn

from submitit import JobEnvironment

from anchorcomp.cluster import slurm
from anchorcomp.cluster.environment import isolate_kernel_caches
from anchorcomp.cluster.job_spec import JobSpec, read_job_spec
from anchorcomp.cluster.processes import ProcessTopology, diagnose_failure, record_failure, run_workers
from anchorcomp.cluster.signals import record_signals

RENDEZVOUS_PORTS = range(20_000, 30_000)


def supervise(spec_path: str, task_index: int, max_requeues: int) -> None:
    """Run one task of the spec at `spec_path`. Exit with an error unless the task is then done.

    Jobs queued by 0.2.0 call this function by its pickled name.
    """
    with record_signals() as received_signals, isolate_kernel_caches():
        spec, job = read_job_spec(Path(spec_path)), JobEnvironment()
        task = spec.tasks[task_index]
        restart_count = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
        if restart_count > max_requeues and not task.is_done(spec.output_directory):
            _exit_after_last_requeue(spec, task_index, max_requeues)
        topology = ProcessTopology.from_settings(spec.load_settings(), task.stage)
        if topology.node_count == 1:
            exit_code = run_workers(spec, task_index, topology, received_signals)
        else:
            exit_code = run_workers(
                spec,
                task_index,
                topology,
                received_signals,
                node_rank=job.node,
                main_address=slurm.read_node_address(job.hostnames[0]),
                main_port=RENDEZVOUS_PORTS[int(job.raw_job_id) % len(RENDEZVOUS_PORTS)],
            )
        if job.node > 0 and (exit_code == 0 or received_signals):
            return  # a nonzero exit code here would end the job while the first node is still saving
        if task.is_done(spec.output_directory):
            return
        if not received_signals:
            sys.exit(diagnose_failure(spec, task_index, exit_code))
        if _has_reached_time_limit(job.raw_job_id, received_signals):
            if restart_count >= max_requeues:
                _exit_after_last_requeue(spec, task_index, max_requeues)
            slurm.run_command("scontrol", "requeue", job.job_id)
        sys.exit("Stopped before the task was done.")


def _has_reached_time_limit(job_id: str, received_signals: Set[int]) -> bool:
    """Distinguish the time limit from scancel and from preemption, after which Slurm requeues the job."""
    if signal.SIGTERM not in received_signals:
        return signal.SIGUSR2 in received_signals
    # For an array's last task, whose ID is the array's, scontrol lists that task first and then the others.
    lines = slurm.run_command("scontrol", "--oneliner", "show", "job", job_id).splitlines()
    return "Reason=TimeLimit" in next((line for line in lines if "Reason=" in line), "")


def _exit_after_last_requeue(spec: JobSpec, task_index: int, max_requeues: int) -> NoReturn:
    error = (
        f"The job was stopped {max_requeues + 1} times by the time limit or preemption "
        f"(requeues={max_requeues}). Run the command again to resume, or raise minutes or requeues in the "
        "site profile."
    )
    sys.exit(record_failure(spec, task_index, error))


if __name__ == "__main__":
    supervise(sys.argv[1], int(os.environ.get("SLURM_ARRAY_TASK_ID", "0")), int(sys.argv[2]))
