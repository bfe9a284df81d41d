"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
LATEST = Path("outputs/latest")
# A run of well under a second: 8 steps an epoch.
TINY = [
    *("model=deep_mlp", "model.depth=2", "model.width=8", "dataset=synthetic", "dataset.shape=[6]"),
    *("dataset.samples=60", "dataset.test_samples=20", "trainer.batch_size=8", "device=cpu"),
]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def start(*words, env=None, **options):
    """`python WORDS` as a real process, in the working directory."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, words)], env=env, **pipes | options)


def finish(process, timeout=240):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def python(*words, **options):
    return finish(start(*words, **options))


def wait_for(condition, process=None, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, finish(process)
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def record(run=LATEST):
    return json.loads(Path(run, "run.json").read_text())


def assert_refused(result, *phrases):
    """Bad input: status 2, a few lines, no traceback, and the cause and fix by name."""
    assert result.status == 2, result
    assert "Traceback" not in result.err
    assert len(result.err.strip().splitlines()) <= 4, result.err
    for phrase in phrases:
        assert phrase in result.err
