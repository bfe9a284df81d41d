"""Kill runs at random moments, check what they leave, resume them, and compare with a run that was left alone."""

import argparse
import contextlib
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

from runner.cli.main import main as command

ROOT = Path(__file__).parent.parent
RUN = [
    *("model=transformer", "model.depth=1", "model.width=16", "model.dropout=0.1", "dataset.samples=200"),
    *("dataset.test_samples=16", "dataset.length=8", "dataset.vocab_size=16", "trainer.batch_size=8", "device=cpu"),
    *("trainer.steps=300", "trainer.checkpoint_every=17", "scheduler=cosine", "hooks=full"),
    "+hooks.noise={target:head,kind:param_grad,action:noise,std:0.01}",
    "+hooks.keep={target:head,kind:output,action:save,every:5}",
]


def started(folder: str) -> subprocess.Popen[bytes]:
    """Returns as soon as the run has a folder. Before that, a kill leaves nothing to lose."""
    words = [sys.executable, "-m", "runner", *RUN, f"hydra.run.dir={folder}"]
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, env={**os.environ, "PYTHONPATH": str(ROOT)})
    while not Path(folder, "run.json").exists() and process.poll() is None:
        time.sleep(0.001)
    return process


def status(folder: str) -> str:
    return json.loads(Path(folder, "run.json").read_text())["status"]


def contents(folder: str) -> list[object]:
    weights = torch.load(max(Path(folder).glob("checkpoints/step*.pt")))["model"]
    tensors = {path.name: path.read_bytes() for path in Path(folder, "tensors").iterdir()}
    return [tensors, {name: value.numpy().tobytes() for name, value in weights.items()}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, rng, steps = parser.parse_args().kills, random.Random(0), []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        process, start = started("whole"), time.monotonic()
        while status("whole") == "running" and process.poll() is None:
            time.sleep(0.01)
        seconds = time.monotonic() - start
        process.wait()
        whole = {table: pd.read_parquet(f"whole/{table}.parquet") for table in ("trace", "metrics")}
        for number in range(10 * kills):
            process = started(folder := f"run{number}")
            time.sleep(rng.uniform(0, seconds))
            process.kill()
            process.wait()
            if status(folder) == "finished":  # too late to count as a kill
                continue
            left = pd.read_parquet(f"{folder}/trace.parquet")
            steps.append(left.step.nunique())
            pd.testing.assert_frame_equal(left, whole["trace"][whole["trace"].step < steps[-1]], check_exact=True)
            assert all(Path(folder, name).is_file() for name in left.saved.dropna())
            with contextlib.redirect_stdout(io.StringIO()):
                assert command(["resume", folder]) == 0
            for table, expected in whole.items():
                pd.testing.assert_frame_equal(pd.read_parquet(f"{folder}/{table}.parquet"), expected, check_exact=True)
            assert contents(folder) == contents("whole")
            if len(steps) == kills:
                break
    print(
        f"{len(steps)} kills, with {min(steps)} to {max(steps)} of 300 steps on disk: each resumed to the same result"
    )


if __name__ == "__main__":
    main()
