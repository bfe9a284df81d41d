"""Errors and warnings for users. Each names its cause and the fix."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable

_MOST_CHOICES = 16


class RunnerError(Exception):
    """Something that the user can mend. The command line prints it without a traceback."""

    exit_status = 2


class WriteError(RunnerError):
    """The run folder could not be written."""

    exit_status = 1


class RunnerWarning(UserWarning):
    """Something is missing from a result, but the work goes on."""


def warn(message: str) -> None:
    warnings.warn(message, RunnerWarning, stacklevel=3)


def tell(message: str) -> None:
    """A warning from inside the user's training. No filter of theirs hides it, or turns it into an exception."""
    with contextlib.suppress(OSError, ValueError):  # stderr may be on the full disk too, or be closed
        warnings.showwarning(RunnerWarning(message), RunnerWarning, "hookrunner", 0)


def some(items: Iterable[object], most: int = 4) -> str:
    """The first few that differ, and how many more there are."""
    distinct = list(dict.fromkeys(map(str, items)))
    shown = ", ".join(distinct[:most])
    return f"{shown} and {len(distinct) - most} more" if len(distinct) > most else shown


def suggest(word: object, choices: Iterable[str]) -> str:
    """The sentence that ends an error: the nearest valid choice, or else the first few."""
    options = list(dict.fromkeys(choices))
    by_lower_case = {option.lower(): option for option in options}
    typed = str(word)[:200].lower()
    if nearest := difflib.get_close_matches(typed, by_lower_case):
        nearest.sort(key=lambda option: sorted(option) != sorted(typed))  # swapped letters are the likeliest slip
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    if not options:
        return "There is nothing to choose from."
    if len(options) > _MOST_CHOICES:
        options[_MOST_CHOICES:] = ["..."]
    return f"Choose from: {', '.join(options)}."
