"""`report RUN`: write report.html into a run or sweep folder."""

import argparse

from runner.analysis.report import page
from runner.cli import terminal
from runner.trace import stored


def main(args: argparse.Namespace) -> int:
    path = page.write(stored.open_folder(args.run))
    terminal.say(
        f"Wrote {terminal.short(path)} ({path.stat().st_size / 1e6:.1f} MB). It opens offline, in any browser."
    )
    return 0
