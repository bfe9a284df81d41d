"""Measures of whole commands and whole epochs: start-up, an epoch, peak memory, and loading a big trace."""

import argparse
import contextlib
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
_LOAD = """
import sys, time, runner
runner.load
start = time.perf_counter()
rows = len(runner.load(sys.argv[1], target=sys.argv[2]))
print(rows, time.perf_counter() - start)
"""


def measured(*words: object) -> tuple[float, float, str]:
    """Seconds, peak memory in MB and output of `python WORDS`."""
    start = time.perf_counter()
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, env=env) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{words} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def startup() -> None:
    pairs = [
        (measured("-m", "runner", "experiment=relu_hooks")[0], measured("-c", "import torch")[0]) for _ in range(8)
    ]
    ours, torch = (statistics.median(each) for each in zip(*pairs[1:]))
    print(
        f"start-up: {statistics.median(a / b for a, b in pairs[1:]):.2f} x import torch ({ours:.2f} s, {torch:.2f} s)"
    )


def memory() -> None:
    words = ("-m", "runner", "model=iris_net", "hooks=full", "trainer.batch_size=4")
    short, long = (measured(*words, f"trainer.steps={steps}")[1] for steps in (10_000, 100_000))
    print(f"peak memory: {long / short:.3f} x ({short:.0f} MB at 10,000 steps, {long:.0f} MB at 100,000)")


def load() -> None:
    for millions in (2.5, 10):
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, to keep this one small.
            write = "import sys, runner; from benchmarks.big_trace import write; from pathlib import Path; "
            write += (
                f"write(Path(sys.argv[1]), {int(millions * 1e6)}); print(runner.load(sys.argv[1], stop=1).target[20])"
            )
            target = measured("-c", write, Path(folder, "run"))[2].strip()
            runs = [measured("-c", _LOAD, Path(folder, "run"), target) for _ in range(3)]
        seconds = statistics.median(float(output.split()[1]) for _, _, output in runs)
        rows, peak = runs[0][2].split()[0], max(peak for _, peak, _ in runs)
        print(f"load {rows} of {millions} million rows: {seconds:.2f} s, {peak:.0f} MB for the process")


def epoch() -> None:
    """Both sides read the same IDX files, train one epoch and evaluate. The pixels are random; speed does not care."""
    from runner.models.convnet import ConvNet
    from runner.models.mlp import MLP

    import runner

    _write_idx(Path("data/MNIST/raw"))
    for name, model in (("mlp", MLP), ("convnet", ConvNet)):
        words = [f"model={name}", "dataset=mnist", "dataset.root=data", "hooks=backward_norms", "device=cpu"]
        runner.run([*words, "trainer.steps=2"])
        rounds = [
            (
                _timed(_torchvision_epoch, model()),
                _timed(runner.run, [*words, "trainer.epochs=1"]),
                _timed(_bare_epoch, model()),
            )
            for _ in range(3)
        ]
        theirs, ours, bare = (statistics.median(each) for each in zip(*rounds))
        gain, ceiling = (statistics.median(each[0] / each[i] for each in rounds) for i in (1, 2))
        print(
            f"epoch, {name}: {gain:.2f} x faster ({theirs:.1f} s, {ours:.1f} s); "
            f"a bare loop is {ceiling:.2f} x faster ({bare:.1f} s)"
        )


def _timed(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def _torchvision_epoch(model) -> None:
    import torch
    from torchvision import datasets, transforms

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for x, y in torch.utils.data.DataLoader(datasets.MNIST("data", transform=transform), 64, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    with torch.no_grad():
        for x, y in torch.utils.data.DataLoader(datasets.MNIST("data", train=False, transform=transform), 64):
            (model(x).argmax(1) == y).sum().item()


def _bare_epoch(model) -> None:
    """The same arithmetic on tensors in memory, with no hooks and no checks: what no loop can beat."""
    import torch
    from torchvision import datasets

    train, test = (datasets.MNIST("data", train=each) for each in (True, False))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for indices in torch.randperm(len(train)).split(64):
        optimizer.zero_grad()
        x = (train.data[indices, None] / 255 - 0.1307) / 0.3081
        torch.nn.functional.cross_entropy(model(x), train.targets[indices]).backward()
        optimizer.step()
    with torch.no_grad():
        for x, y in zip(test.data.split(64), test.targets.split(64)):
            (model((x[:, None] / 255 - 0.1307) / 0.3081).argmax(1) == y).sum().item()


def _write_idx(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for split, count in (("train", 60_000), ("t10k", 10_000)):
        for name, array in (
            ("images-idx3", rng.integers(256, size=(count, 28, 28), dtype="u1")),
            ("labels-idx1", rng.integers(10, size=count, dtype="u1")),
        ):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())


MEASURES = {"startup": startup, "memory": memory, "load": load, "epoch": epoch}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(MEASURES)}; default: all")
    names = parser.parse_args(words).measures or MEASURES
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        # In this order: `epoch` fills this process, and a child's peak memory starts at its parent's.
        for name in sorted(names, key=list(MEASURES).index):
            MEASURES[name]()


if __name__ == "__main__":
    main()
