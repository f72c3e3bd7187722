"""Reads ahead of the main thread, and writes behind it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


def map_ahead[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, prefetch_count: int
) -> Generator[R]:
    """Yield `function(item)` for each of `items`, in order, computed up to `prefetch_count` items ahead."""
    executor = ThreadPoolExecutor(thread_count, "prefetch")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


class BackgroundWriter:
    """Runs one write at a time on a thread. Its error is raised by the next call, or on exit.

    Exiting the context waits for the last write, also after an exception or a stop signal.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "writer")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._executor:
            self.wait_for_write()

    def submit_write(self, write: Callable[..., None], *args: Any) -> None:
        """Wait for the previous write, then start `write(*args)`. `args` must not change meanwhile."""
        self.wait_for_write()
        self._pending = self._executor.submit(write, *args)

    def check_write(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that still runs."""
        if self._pending is not None and self._pending.done():
            self.wait_for_write()

    def wait_for_write(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()
