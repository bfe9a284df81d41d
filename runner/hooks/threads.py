"""Which thread a session follows. There is one at a time, since calls and steps of two cannot be put in one order."""

import sys
import threading
import time
import traceback
import weakref

_WAITING_FOR_A_THREAD = ("Thread.join", "Future.result")
GRACE_SECONDS = 0.5  # that a new thread gives the one that started it, to begin its own training or to wait


class Threads:
    """With `finds_steps`, the session tells the steps by itself, so it must stay with a thread between calls too."""

    def __init__(self, finds_steps: bool) -> None:
        self._finds_steps = finds_steps
        self._opener = self._followed = threading.current_thread()
        self.ident = threading.get_ident()  # of the one that is followed
        self.has_trained = self.has_left_out = False  # any of them
        self._left_out: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._lock = threading.Lock()

    def is_left_out(self) -> bool:
        """The running thread."""
        return threading.get_ident() != self.ident and threading.current_thread() in self._left_out

    def follow_this_one(self, is_in_call: bool) -> bool:
        """Another thread calls a model. `is_in_call`: the one that is followed is in the middle of a call."""
        thread = threading.current_thread()
        if thread in self._left_out:
            return False
        is_new = thread is not self._opener
        deadline = time.monotonic() + GRACE_SECONDS * (is_new and self._finds_steps and not self.has_left_out)
        while time.monotonic() < deadline and not _is_away(self._followed):
            time.sleep(0.005)
        with self._lock:
            is_claimed = self.has_trained or self._followed is not self._opener
            is_busy = is_in_call or (self._finds_steps and is_claimed and not _is_away(self._followed))
            if is_busy:
                self.has_left_out = True
                self._left_out.add(thread if is_new else self._followed)
            if is_busy and is_new:
                return False
            self._followed, self.ident = thread, threading.get_ident()
            return True


def _is_away(thread: threading.Thread) -> bool:
    """It has ended, or waits for another to end."""
    frame = sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None
    return frame is None or any(
        each.f_code.co_qualname in _WAITING_FOR_A_THREAD for each, _ in traceback.walk_stack(frame)
    )
