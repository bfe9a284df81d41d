"""What the optimizer does to the weights: nothing, too little or too much."""

import numpy as np
import pandas as pd

from runner.analysis.rules import fixes
from runner.analysis.rules.evidence import Evidence
from runner.analysis.rules.finding import Finding, Limits, MissingDataError, also, needs

_SPEC = '{target: "**", kind: [param, update], every: 7}'
_PARAMETER = ["target", "slot"]
_GOOD_PEAK = 1e-2  # the largest ratio of a run whose usual one is about 1e-3
_STARVED = ("input_scale", "vanishing_gradient", "dead_units", "saturated_units", "no_gradient", "not_updated")


def not_updated(evidence: Evidence, limits: Limits) -> list[Finding]:
    if not evidence.trains:
        return []
    gradients, values, updates = (evidence.rows(kind) for kind in ("param_grad", "param", "update"))
    reached = evidence.rows("grad_output").groupby("target")["norm"].agg(["max", "size"])
    reached = reached.index[(reached["max"] > 0) & (reached["size"] >= 3)]
    notes = [note for note in evidence.run.record["notes"] if isinstance(note, dict)]
    named = [str(note.get("target")) for note in notes if "never stepped" in str(note.get("reason"))]
    named += [name for name, _ in evidence.never_fired("param_grad", "never stepped")]
    unstepped = [name for name in dict.fromkeys(named) if name in reached]
    if unstepped and not evidence.is_half:
        text = f"{unstepped[0]} gets a gradient, but its optimizer never stepped.{also(unstepped[1:])}"
        return [Finding("not_updated", "warning", unstepped[0], 0, text, "Call optimizer.step() after backward().")]
    if "param_grad" not in evidence.recorded or not evidence.recorded & {"param", "update"}:
        raise needs("the parameters' gradients and updates", '{target: "**", kind: [param, param_grad, update]}')
    # One look proves nothing: a warm-up may begin at a rate of zero.
    seen = values.groupby(_PARAMETER)[["norm", "mean"]].agg(["nunique", "size"])
    still = {key: row.iloc[0] == row.iloc[2] == 1 for key, row in seen.iterrows() if row.iloc[1] > 1}
    if updates.index.nunique() > 1:
        moved = updates.groupby(_PARAMETER)["norm"].max()
        outside = evidence.never_fired("update", "no optimizer step")
        still = dict.fromkeys(outside, True) | (moved == 0).to_dict() | still
    pushed = gradients[gradients["norm"] > 0]
    if len(values):  # a gradient that came after the last look has had no chance to show
        pushed = pushed[pushed.index < values.index.max()]
    sizes = pushed.groupby(_PARAMETER)["norm"].median()
    # A layer counts if none of it moves: a bias in front of a normalisation has only rounding for a gradient.
    stuck = pd.Series([still.get(key, False) for key in sizes.index], sizes.index, bool).groupby(level=0).all()
    layers = [name for name in evidence.layers if stuck.get(name, False)]
    hooks = {name: evidence.hook_on([name], ("update",), ("zero", "scale")) for name in layers}
    groups = [[name for name in layers if bool(hooks[name]) == meant] for meant in (False, True)]
    return [_stuck(evidence, group, sizes, hooks[group[0]]) for group in groups if group]


def _stuck(evidence: Evidence, layers: list[str], gradients: pd.Series, hook: str) -> Finding:
    target = layers[0]
    text = f"{target} has a gradient (norm {gradients[target].max():.2g}), but never changes.{also(layers[1:])}"
    if hook:
        advice = f"The hook '{hook}' freezes it. Remove the hook if that is not meant."
        return Finding("not_updated", "info", target, 0, text, advice, fixes.without_hook(evidence, hook))
    updates = evidence.rows("update")
    if target not in set(updates["target"]):
        advice = "Give its parameters to the optimizer; or, to freeze it, turn off their requires_grad."
        return Finding("not_updated", "warning", target, 0, text, advice)
    advice = "The optimizer holds it, but its steps are zero or lost in rounding. Check its learning rate."
    overrides = fixes.learning_rate(evidence, 1000) if updates["norm"].max() == 0 else ()
    return Finding("not_updated", "warning", target, 0, text, advice, overrides, causes=_STARVED[:4])


def update_ratio(evidence: Evidence, limits: Limits) -> list[Finding]:
    if not evidence.trains:
        return []
    if "update" not in evidence.recorded:
        if not evidence.config:
            raise MissingDataError(
                f"It needs updates: a torch optimizer's steps, with 'health' or the spec {_SPEC}. "
                "If the optimizer steps less often than the session, leave out 'every'."
            )
        if evidence.survey.last_step == 0 and evidence.curves.bad_loss == 0:
            return []
        raise needs("the parameters' updates", _SPEC)
    rows = evidence.rows("update")
    # Biases and gains start at 0 or 1, where a ratio means little; and so does a matrix that starts at zero.
    rows = rows[rows["shape"].str.contains("x") & rows["action"].isin(["log", "save", "scale"])]
    from_zero = rows.groupby(_PARAMETER)["ratio"].transform(lambda ratio: not np.isfinite(ratio.iloc[0]))
    rows = rows[~from_zero.astype(bool) & (rows["ratio"] > 0) & np.isfinite(rows["ratio"])]
    if rows.empty:
        return []
    return _too_large(evidence, rows, limits["high"]) or _too_small(evidence, rows, limits["low"])


def _too_large(evidence: Evidence, rows: pd.DataFrame, high: float) -> list[Finding]:
    ratios = rows.groupby([rows.index, "target"])["ratio"].max().unstack()
    lasting = ratios.columns[(ratios.median() > high) & (ratios.count() >= 4)]
    # Steps that are too large soon inflate the weights, which hides them; so one that rewrites a layer counts too.
    # Its size in absolute terms tells it from an ordinary step on weights that start tiny.
    violent = rows[(rows["ratio"] > 10 * high) & (rows["norm"] / rows["numel"] ** 0.5 > high / 5)]
    layers = list(dict.fromkeys([*violent["target"], *lasting]))
    if not layers:
        return []
    target = (ratios[layers].where(ratios[layers] > high).bfill().iloc[0]).idxmax()
    ratio = ratios[target].dropna()
    step = int((ratio > high).idxmax())
    text = (
        f"At step {step} the update of {target} is {ratio[step]:.2g} times the size of its weights, and the median is "
        f"{ratio.median():.2g}; about 0.001 is healthy.{also([name for name in layers if name != target])}"
    )
    overrides = fixes.learning_rate(evidence, max(3 * _GOOD_PEAK / ratio[step], 1e-6))
    # The first layer of a deep normalised network takes one such step and is none the worse for it.
    passing = evidence.has_learned or len(layers) < ratios.shape[1] / 4
    severity = "info" if passing and not len(lasting) and ratio.max() < 100 * high else "warning"
    causes = ("input_scale", "exploding_gradient")
    return [Finding("update_ratio", severity, target, step, text, "Lower the learning rate.", overrides, (), causes)]


def _too_small(evidence: Evidence, rows: pd.DataFrame, low: float) -> list[Finding]:
    """Judged by a layer's largest step, since steps shrink as a run converges or its rate decays."""
    rows = rows[~rows["module"].str.contains("Embedding")]  # a step touches few of a table's rows
    peaks = rows.groupby("target")["ratio"].max()
    slow = [name for name in evidence.layers if peaks.get(name, low) < low]
    if not slow or rows.index.nunique() < 2 or evidence.is_warming_up:
        return []
    target = peaks[slow].idxmin()
    text = f"No update of {target} exceeds {peaks[target]:.2g} of the size of its weights; about 0.001 is healthy."
    text += also([name for name in slow if name != target])
    gradients = evidence.rows("param_grad").groupby("target")["norm"].max()
    rates = (rows.groupby("target")["norm"].max() / gradients).dropna()
    if len(slow) > len(peaks) / 2:
        advice, overrides = "Raise the learning rate.", fixes.learning_rate(evidence, _GOOD_PEAK / peaks.max())
        harmless = evidence.has_learned
    else:
        advice, overrides = "The other layers move faster. Check this one's learning rate and gradient.", ()
        harmless = not rates.get(target, np.inf) < rates.median() / 100  # else it has a rate of its own
    severity, step = "info" if harmless else "warning", int(rows.index.min())
    return [Finding("update_ratio", severity, target, step, text, advice, overrides, causes=_STARVED)]
