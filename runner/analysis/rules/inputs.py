"""Data that reaches the first weights far from unit scale."""

import pandas as pd

from runner.analysis.rules import fixes
from runner.analysis.rules.evidence import Evidence
from runner.analysis.rules.finding import Finding, Limits, needs


def input_scale(evidence: Evidence, limits: Limits) -> list[Finding]:
    if "input" not in evidence.recorded:
        raise needs("the first layer's input", '{target: "**", has_params: true, kind: input, stop: 3}')
    for (target, slot), rows in _entrances(evidence).groupby(["target", "slot"], sort=False):
        mean, std = rows["mean"].median(), rows["std"].median()
        size = (rows["norm"] / rows["numel"] ** 0.5).median()
        largest = max(rows["max"].max(), -rows["min"].min())
        # One-hot and other sparse features have a small spread, but values of a fair size.
        too_small = 0 < size < limits["low"] and largest < 10 * limits["low"]
        if not (size > limits["high"] or too_small):
            continue
        text = (
            f"The input of {'the model' if target == '.' else target} has mean {mean:.3g} and standard deviation "
            f"{std:.3g}, from {rows['min'].min():.3g} to {rows['max'].max():.3g}. Initial weights assume about 0 and 1."
        )
        which = {"slot": slot} if slot not in ("", "0") else {}
        overrides = fixes.hook(
            evidence, "rescale", target, kind="input", **which, action="scale", factor=f"{1 / size:.3g}"
        )
        advice = "Standardise the data: subtract its mean, and divide by its standard deviation."
        return [Finding("input_scale", "warning", target, int(rows.index[0]), text, advice, overrides)]
    return []


def _entrances(evidence: Evidence) -> pd.DataFrame:
    """Where data meets weights. A model may well rescale its input before that, or begin with a normalisation."""
    rows = evidence.rows("input")
    rows = rows[(rows["op"] == "") & (rows["call"] == 0)]
    given, inner = rows[rows["target"] == "."], rows[rows["target"].isin(set(evidence.layers) - {"."})]
    if len(inner):
        is_first = inner["target"].isin([name for name in evidence.layers if name != "."][:1])
        # A second input goes to a layer of its own, and is known there by its norm.
        rows = inner[(is_first & inner["slot"].isin(["", "0"])) | inner["norm"].isin(given["norm"])]
    else:
        rows = given[given["slot"].isin(["", "0"])]
    return rows[rows["dtype"].str.contains("float") & ~rows["module"].str.contains("Norm|Embedding")]
