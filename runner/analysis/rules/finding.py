"""What a rule returns."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence

SEVERITIES = ("error", "warning", "info")
Limits = Mapping[str, float]  # one rule's thresholds


@dataclasses.dataclass(frozen=True)
class Finding:
    rule: str
    severity: str
    target: str  # a module's path; "." for the model as a whole
    step: int  # the first at which it shows
    evidence: str
    advice: str
    overrides: tuple[str, ...] = ()  # the advice as config, where config can express it
    symptoms: tuple["Finding", ...] = ()
    causes: tuple[str, ...] = ()  # the rules whose findings, if they come earlier, would explain this one

    @property
    def fix(self) -> str:
        return f"{self.advice} Overrides: {shlex.join(self.overrides)}" if self.overrides else self.advice


class MissingDataError(Exception):
    """A rule cannot be checked. The message says what to record."""


def needs(what: str, spec: str) -> MissingDataError:
    return MissingDataError(f"It needs {what}. Use hooks=health, or add the spec {spec}.")


def also(names: Sequence[str], lead: str = "Likewise") -> str:
    """The sentence that stands for a line about each further layer."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f" {lead}: {', '.join(names[:4])}{more}." if names else ""
