"""Write steps to disk off the training thread, through a bounded queue."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import pyarrow as pa

from runner.errors import WriteError
from runner.trace import files, schema
from runner.trace.parts import PartWriter

Step = TypeVar("Step")

INTERVAL = 2.0  # seconds between writes; a kill loses this much, plus the write in progress
MAX_ROWS = 10_000  # waiting rows at which training waits for the disk
MAX_BYTES = 256 * 2**20  # the same for tensors


class Writer(Generic[Step]):
    """`tabulate` turns finished steps into a trace table and a metrics table, on the writer's thread."""

    def __init__(self, run: Path, rank: int, tabulate: Callable[[list[Step]], tuple[pa.Table, pa.Table]]) -> None:
        self._run = run
        self._tabulate = tabulate
        self._trace = PartWriter(run / schema.TRACE_FOLDER, rank)
        self._metrics = PartWriter(run / schema.METRICS_FOLDER, rank)
        self._changed = threading.Condition()
        self._steps: list[Step] = []
        self._tensors: list[Callable[[], None]] = []
        self._rows = self._bytes = 0
        self._queued = self._written = 0
        self._urgent = self._closing = False
        self._error: WriteError | None = None
        self._thread = threading.Thread(target=self._work, name="hookrunner-writer", daemon=True)
        self._thread.start()

    def add_step(self, step: Step, rows: int) -> None:
        with self._changed:
            self._steps.append(step)
            self._rows += rows
            self._added()

    def add_tensor(self, write: Callable[[], None], size: int) -> None:
        """`write` runs before any later step is written, so no row points to a missing file."""
        with self._changed:
            self._tensors.append(write)
            self._bytes += size
            self._added()

    def flush(self) -> None:
        """Return once all that was added is on disk."""
        with self._changed:
            self._hurry_until(lambda: self._written == self._queued)

    def close(self) -> None:
        with self._changed:
            self._closing = self._urgent = True
            self._changed.notify_all()
        self._thread.join()
        if self._error:
            raise self._error

    def _added(self) -> None:
        self._queued += 1
        if self._error or self._rows >= MAX_ROWS or self._bytes >= MAX_BYTES:
            self._hurry_until(lambda: not self._rows and not self._bytes)

    def _hurry_until(self, done: Callable[[], bool]) -> None:
        self._urgent = True
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._error or done())
        if self._error:
            raise self._error

    def _work(self) -> None:
        closing = False
        while not closing and not self._error:
            with self._changed:
                self._changed.wait_for(lambda: self._urgent, INTERVAL)
                steps, tensors, queued, closing = self._steps, self._tensors, self._queued, self._closing
                self._steps, self._tensors, self._rows, self._bytes, self._urgent = [], [], 0, 0, False
                self._changed.notify_all()
            try:
                self._write(steps, tensors)
            except BaseException as error:  # raised on the training thread, at its next step
                self._error = error if isinstance(error, WriteError) else files.cannot_write(self._run, error)
            with self._changed:
                self._written = queued
                self._changed.notify_all()

    def _write(self, steps: list[Step], tensors: list[Callable[[], None]]) -> None:
        while tensors:
            tensors.pop()()
        if steps:
            trace, metrics = self._tabulate(steps)
            steps.clear()
            self._trace.append(trace)
            self._metrics.append(metrics)
