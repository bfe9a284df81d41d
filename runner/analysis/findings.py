"""What is wrong with a run, where, and what would fix it. docs/diagnose.md describes the rules."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from runner import thresholds
from runner.analysis.rules import gradients, inputs, losses, nonfinite, units, updates
from runner.analysis.rules.evidence import Evidence
from runner.analysis.rules.finding import SEVERITIES, Finding, Limits, MissingDataError
from runner.trace import stored

__all__ = ["Diagnosis", "Finding", "diagnose", "examine", "rows_of"]

# Of two findings that begin at the same step, the one higher up is the likelier cause.
RULES: dict[str, Callable[[Evidence, Limits], list[Finding]]] = {
    "input_scale": inputs.input_scale,
    "saturated_units": units.saturated_units,
    "exploding_gradient": gradients.exploding_gradient,
    "vanishing_gradient": gradients.vanishing_gradient,
    "dead_units": units.dead_units,
    "no_gradient": gradients.no_gradient,
    "not_updated": updates.not_updated,
    "update_ratio": updates.update_ratio,
    "nonfinite": nonfinite.nonfinite,
    "loss_spike": losses.loss_spike,
    "overfit": losses.overfit,
    "loss_stalled": losses.loss_stalled,
}
COLUMNS = ["rule", "severity", "target", "step", "evidence", "fix", "overrides", "symptom_of"]


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # the likely cause first, each with its symptoms
    unchecked: dict[str, str]  # each rule that lacked data, and what to record


def diagnose(path: stored.PathLike, overrides: Sequence[str] = ()) -> pd.DataFrame:
    """A row for each finding of a run or a sweep. The likely cause comes first, and its symptoms right after it.

        runner.diagnose("outputs/latest", ["diagnose.dead_units.fraction=0.8"])

    `fix` is for people, and `overrides` is the same as a list, ready for `runner.run`. `symptom_of` is the rule
    that explains a row, or ''. `frame.attrs["unchecked"]` names the rules that lacked data, by run.
    """
    found = {run.name: examine(run, overrides) for run in stored.open_runs(path)}
    rows = [row | {"run": name} for name, each in found.items() for row in rows_of(each)]
    frame = pd.DataFrame(rows, columns=[*COLUMNS, "run"]).astype({"step": "int64"})
    frame.attrs["unchecked"] = {name: each.unchecked for name, each in found.items()}
    return frame


def examine(run: stored.Run, overrides: Sequence[str] = ()) -> Diagnosis:
    """Apply every rule, with the thresholds of the run's config and then those of `overrides`."""
    limits = thresholds.resolve(thresholds.overridden(run.config.get("diagnose") or {}, overrides))
    findings: list[Finding] = []
    unchecked = {}
    with np.errstate(all="ignore"):  # the rows of a diverged run overflow when squared
        evidence = Evidence(run)
        for name, rule in RULES.items():
            try:
                findings += rule(evidence, limits[name]) if name in limits else []
            except MissingDataError as missing:
                unchecked[name] = str(missing)
    return Diagnosis(_grouped(findings), unchecked)


def rows_of(diagnosis: Diagnosis) -> list[dict[str, Any]]:
    return [
        {name: getattr(each, name) for name in COLUMNS[:6]}
        | {"overrides": list(each.overrides), "symptom_of": "" if each is cause else cause.rule}
        for cause in diagnosis.findings
        for each in (cause, *cause.symptoms)
    ]


def _grouped(findings: list[Finding]) -> list[Finding]:
    """Each finding joins the earliest one that can explain it. A group is as severe as its worst member."""
    groups: list[list[Finding]] = []
    # A stall has no onset: whatever else is wrong explains it.
    for finding in sorted(findings, key=lambda each: (each.rule == "loss_stalled", each.severity == "info", each.step)):
        causes = (g for g in groups if any(f.rule in finding.causes and f.severity != "info" for f in g))
        if group := next(causes, None):
            if finding.rule == "loss_stalled":  # whose own advice could undo the cause's
                finding = dataclasses.replace(finding, advice=f"Mend its cause, {group[0].rule}.", overrides=())
            group.append(finding)
        else:
            groups.append([finding])
    joined = [
        dataclasses.replace(
            group[0], severity=min((each.severity for each in group), key=SEVERITIES.index), symptoms=tuple(group[1:])
        )
        for group in groups
    ]
    return sorted(joined, key=lambda each: SEVERITIES.index(each.severity))
