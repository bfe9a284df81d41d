"""Findings in the terminal."""

from runner.trace import stored


def closing_findings(run: stored.Run) -> None:
    """The findings that end a run's summary."""
