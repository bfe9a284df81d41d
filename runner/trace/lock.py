"""One writer to a folder. The system drops the lock when its process dies, which tells live from dead."""

import contextlib
import fcntl
import os
import time
import weakref
from pathlib import Path

from runner.trace.files import inside

_NAME = ".lock"
_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Raises BlockingIOError if another writer holds the folder."""

    def __init__(self, folder: Path) -> None:
        self._file = inside(folder, _NAME).open("ab")
        for tries_left in reversed(range(10)):  # a reader holds the lock for an instant, to test it
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if tries_left:
                    time.sleep(0.01)
                    continue
                self.release()
                raise
            except OSError:
                pass  # Some cluster file systems have no locks. A run.json that exists still keeps others out.
            break
        _held.add(self)

    def release(self) -> None:
        self._file.close()


def is_held(folder: Path) -> bool:
    try:
        with inside(folder, _NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # held; or there are no locks here, and run.json's own word must do
        return True
    return False


def _release_in_child() -> None:
    """A DataLoader worker that outlives its killed parent must not keep the run looking alive."""
    for lock in list(_held):
        with contextlib.suppress(OSError):
            lock.release()


os.register_at_fork(after_in_child=_release_in_child)
