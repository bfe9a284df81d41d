"""The first tensor, in firing order, that holds a NaN or an infinity."""

import math

import pandas as pd

from runner.analysis.rules import fixes, sample
from runner.analysis.rules.evidence import Evidence
from runner.analysis.rules.finding import Finding, Limits, needs

_CAUSES = ("input_scale", "update_ratio", "exploding_gradient")


def nonfinite(evidence: Evidence, limits: Limits) -> list[Finding]:
    survey, curves = evidence.survey, evidence.curves
    if not evidence.recorded and not len(curves.loss) and min(curves.bad_loss, curves.bad_eval_loss) == math.inf:
        raise needs("a loss or any tensor", '{target: "**", leaf: true, kind: output}')
    stuck = min(survey.unrecovered.values(), default=math.inf)
    stopped = evidence.run.record["status"] == "failed" and stuck == survey.last_step
    if evidence.is_half and survey.last_step - stuck < limits["overflows"] and not stopped:
        stuck = math.inf  # a GradScaler skips such steps while it looks for its scale
    harm = min(curves.bad_loss, stuck)
    if curves.bad_eval_loss < min(harm - 1, survey.bad_value):  # neither a tensor nor the next step bears it out
        return [_held_out(evidence), *_in_tensors(evidence, harm)]
    return _in_tensors(evidence, min(harm, curves.bad_eval_loss))


def _held_out(evidence: Evidence) -> Finding:
    step = int(evidence.curves.bad_eval_loss)
    severity = "info" if (evidence.curves.eval_loss.index > step).any() else "warning"
    text = "The held-out loss is not finite, though no recorded tensor and no training loss up to then shows why."
    return Finding("nonfinite", severity, ".", step, text, "Check the held-out data, and how that loss is computed.")


def _in_tensors(evidence: Evidence, harm: float) -> list[Finding]:
    """`harm` is the step at which a loss or the gradients were lost for good, or inf."""
    survey, curves = evidence.survey, evidence.curves
    if harm < math.inf:
        # A NaN that training lived with for long is not the one that ended it.
        return [_first(evidence, int(survey.bad_value if harm - 1 <= survey.bad_value < harm else harm), "error")]
    if survey.bad_value < math.inf:
        survived = len(curves.loss) or evidence.recorded & set(sample.GRADIENTS)
        return [_first(evidence, int(survey.bad_value), "info" if survived else "error")]
    if survey.bad_gradient < math.inf and not evidence.is_half:
        return [_first(evidence, int(survey.bad_gradient), "info")]
    return []


def _first(evidence: Evidence, step: int, severity: str) -> Finding:
    rows = sample.whole_step(evidence.run.path, step)
    rows = rows.assign(order=rows.groupby("rank").cumcount(), bad=(rows["nan_count"] > 0) | (rows["inf_count"] > 0))
    rows = rows[~_masks(rows)]
    # Rank 0 alone has rows for parameters, which shifts its count; and one rank's NaN reaches the others' gradients.
    bad = rows.assign(backward=rows["kind"].isin([*sample.GRADIENTS, "update"]))[rows["bad"]]
    bad = bad.drop_duplicates("rank").sort_values(["backward", "order"])
    advice = "Guard logs, roots and divisions there, and check the data."
    stopped = evidence.run.record["status"] == "failed" and severity == "error"
    if stopped and evidence.trains and evidence.setting("trainer.stop_on_nonfinite"):
        advice = f"The replay command names the op at fault. {advice}"
    if bad.empty:
        seen = "Every recorded tensor of that step is finite." if len(rows) else "No tensor of that step is recorded."
        return Finding("nonfinite", severity, ".", step, f"The loss is not finite. {seen}", advice, causes=_CAUSES)
    row = bad.iloc[0]
    before = rows[(rows["rank"] == row["rank"]) & (rows["order"] < row["order"]) & (rows["kind"] != "param")]
    rank = f" on rank {row['rank']}" if rows["rank"].nunique() > 1 else ""
    text = (
        f"The first non-finite tensor is {_name(row)}{rank}: "
        f"{row['nan_count']:,} NaN and {row['inf_count']:,} infinite of {row['numel']:,} values."
    )
    if len(before):
        last = before.iloc[-1]
        text += f" Just before, {_name(last)} was finite, from {last['min']:.3g} to {last['max']:.3g}."
    if severity == "info":
        text += " Training went on with finite gradients and loss."
    overrides: tuple[str, ...] = ()
    if row["kind"] == "input" and not row["order"]:
        advice = "The batch itself holds them. Clean or drop those samples."
    elif row["action"] not in ("log", "save"):
        advice, overrides = f"The hook '{row['hook']}' made them. Remove it.", fixes.without_hook(evidence, row["hook"])
    elif row["dtype"] == "float16":
        advice = f"float16 ends at 65,504: use bfloat16. {advice}"
        overrides = fixes.setting(evidence, "trainer.precision", "bf16")
    causes = _CAUSES if _grew(before) or row["kind"] == "param" else ()
    return Finding("nonfinite", severity, row["target"], step, text, advice, overrides, causes=causes)


def _masks(rows: pd.DataFrame) -> pd.Series:
    """Rows whose only fault is -inf, and after which the outputs turn finite again."""
    suspects = rows["bad"] & (rows["max"] < math.inf) & rows["kind"].isin(["input", "output"])
    next_is_bad = rows["bad"].astype(float).where((rows["kind"] == "output") & ~suspects).bfill()
    return suspects & (next_is_bad == 0)


def _grew(before: pd.DataFrame) -> bool:
    """An overflow follows huge values. A NaN out of ordinary ones has a cause of its own."""
    return before.empty or bool(max(before["max"].max(), -before["min"].min()) > 1e3)


def _name(row: pd.Series) -> str:
    place = "the model" if row["target"] == "." else row["target"]
    slot = f" ({row['slot']})" if row["slot"] not in ("", "0") else ""
    op = f"{row['op']} in " if row["op"] else ""
    return f"the {row['kind']}{slot} of {op}{place}"
