"""`make bench`: every figure of docs/performance.md. Run it on a machine that is doing nothing else."""

import subprocess
import sys

for name in ("steps", "processes", "report"):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
