"""Measure the diagnosis rules on planted faults and on healthy trainings.

    python -m benchmarks.zoo [--seeds 0 1 2] [--keep DIR] [NAME ...]

A fault is found if its rule gives a warning or an error, at the right layer where there is one. The exit status
is 1 if fewer than 90% are found, or if a healthy run gets a warning.
"""

import argparse
import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd

import runner
from benchmarks.zoo_cases import FAULTS, HEALTHY, Train
from runner.errors import suggest

TARGET = 0.9


def alarms(train: Train, path: Path, seed: int) -> pd.DataFrame:
    if not path.exists():
        # A GradScaler's skipped first step makes the scheduler warn.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            train(path, seed)
    found = runner.diagnose(path)
    return found[found["severity"] != "info"]


def measure(names: list[str], seeds: list[int], folder: Path) -> bool:
    faults = found = first = healthy = false = 0
    for name in names:
        fault, outcomes = FAULTS.get(name), []
        for seed in seeds:
            rows = alarms(fault.train if fault else HEALTHY[name], folder / f"{name}-{seed}", seed)
            said = ", ".join(rows["rule"] + " at " + rows["target"]) if len(rows) else "nothing"
            if fault:
                right = (rows["rule"] == fault.rule) & (rows["target"].isin(fault.layers) | (not fault.layers))
                leads = bool(right.any() and right.iloc[0])
                faults, found, first = faults + 1, found + bool(right.any()), first + leads
                outcomes.append("found" if leads else f"{'not first' if right.any() else 'MISSED'} ({said})")
            else:
                healthy, false = healthy + 1, false + bool(len(rows))
                outcomes.append(f"FALSE ALARM ({said})" if len(rows) else "quiet")
        print(f"{name:24} {fault.rule if fault else 'healthy':19} {'; '.join(outcomes)}", flush=True)
    print(f"\nFaults found: {found} of {faults}, and {first} as the first finding. The target is {TARGET:.0%}.")
    print(f"Healthy runs with a warning: {false} of {healthy}. The target is none.")
    return found >= TARGET * faults and not false


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases to run (default: all)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse those that it holds")
    args, cases = parser.parse_args(), [*FAULTS, *HEALTHY]
    for name in set(args.names) - set(cases):
        parser.error(f"there is no case '{name}'. {suggest(name, cases)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        with contextlib.chdir(scratch):  # which leaves the user's outputs/latest alone
            return 0 if measure(args.names or cases, args.seeds, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
