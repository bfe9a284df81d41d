"""The time and size of `report` on a large run: python -m benchmarks.report"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import big_trace

MOST_SECONDS, MOST_MEGABYTES = 15, 10  # for 5 million rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--layers", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        big_trace.write(run, args.rows, args.layers)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "runner", "report", str(run)], check=True, stdout=subprocess.DEVNULL)
        seconds, megabytes = time.perf_counter() - start, (run / "report.html").stat().st_size / 1e6
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"report of {args.rows:,} rows, {args.layers} layers")
    print(
        f"  whole command  {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU (target: {MOST_SECONDS} s)"
    )
    print(f"  report.html    {megabytes:.2f} MB (target: {MOST_MEGABYTES} MB)")
    return int(seconds >= MOST_SECONDS or megabytes >= MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
