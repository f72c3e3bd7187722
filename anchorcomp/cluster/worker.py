"""`python -m anchorcomp.cluster.worker SPEC_PATH TASK_INDEX`: one rank of one task of a job spec."""

import signal
import sys
from pathlib import Path

from anchorcomp.cluster.job_spec import read_job_spec
from anchorcomp.cluster.runner import run_task
from anchorcomp.cluster.signals import STOP_SIGNALS, interrupt_on_signals
from anchorcomp.utils.errors import Interrupted, UserError


def main(spec_path: str, task_index: str) -> None:
    spec = read_job_spec(Path(spec_path))
    try:
        with interrupt_on_signals():
            run_task(spec.load_settings(), spec.tasks[int(task_index)], spec.inputs, spec.name)
    except (Interrupted, KeyboardInterrupt) as interruption:
        # Exit with code 0: after any other, accelerate would kill the ranks that are still saving.
        print(str(interruption) or "Stopped before the task started.", file=sys.stderr)
    except UserError as error:
        sys.exit(str(error))
    finally:
        for signal_number in STOP_SIGNALS:  # a duplicate signal must not change the exit code
            signal.signal(signal_number, signal.SIG_IGN)


if __name__ == "__main__":
    main(*sys.argv[1:])
