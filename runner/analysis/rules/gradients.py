"""Gradients that fade or grow on their way back through the layers, grow over time, or never arrive."""

import numpy as np
import pandas as pd

from runner.analysis.rules import fixes
from runner.analysis.rules.evidence import Evidence, ending, late, onset
from runner.analysis.rules.finding import Finding, Limits, MissingDataError, also, needs
from runner.analysis.rules.sample import GRADIENTS

_SPEC = '{target: "**", has_params: true, kind: [grad_output, param_grad]}'
_STARVING = ("dead_units", "input_scale", "saturated_units", "vanishing_gradient", "exploding_gradient", "update_ratio")
_RESCALE = "Initialise the weights to keep the variance, or add normalisation or skip connections."


def vanishing_gradient(evidence: Evidence, limits: Limits) -> list[Finding]:
    norms = _by_depth(evidence)
    # The largest of several layers at each end, since a side branch (a gate, a query) may be faint by design.
    ends = min(max(norms.shape[1] // 8, 1), 3)
    ratio = (norms.iloc[:, -ends:].max(axis=1) / norms.iloc[:, :ends].max(axis=1)).dropna()
    return _across_depth(evidence, "vanishing_gradient", norms, ratio, limits["ratio"])


def exploding_gradient(evidence: Evidence, limits: Limits) -> list[Finding]:
    norms = _by_depth(evidence)
    # The median, since small embeddings in front of a normalisation have large gradients by design.
    ends = max(norms.shape[1] // 4, 1)
    ratio = (norms.iloc[:, :ends].median(axis=1) / norms.iloc[:, -ends:].max(axis=1)).dropna()
    in_depth = _across_depth(evidence, "exploding_gradient", norms, ratio, limits["ratio"])
    from_the_start = [each for each in in_depth if each.severity != "info" and each.step == ratio.index[0]]
    return from_the_start or _within(evidence, limits["norm"]) or _over_time(evidence, limits["growth"]) or in_depth


def no_gradient(evidence: Evidence, limits: Limits) -> list[Finding]:
    norms = _norms(evidence.rows("param_grad"))
    reached = _norms(evidence.rows("grad_output")).max()
    absent = {module for module, _ in evidence.never_fired("param_grad", ".grad is None")}
    # Without an optimizer to watch, gradients that were cleared early look absent too.
    cleared = {module for module, _ in evidence.never_fired("param_grad", "cleared")}
    absent -= {module for module in cleared if reached.get(module, 0) > 0 or (norms.empty and reached.empty)}
    if norms.empty and not absent:
        if "param_grad" in evidence.recorded or evidence.config.get("mode") == "eval":
            return []
        if cleared:
            raise MissingDataError("The gradients were cleared before they were read. Pass optimizer= to attach.")
        raise needs("the parameters' gradients", _SPEC)
    found = []
    if cut := [name for name in evidence.layers if name in absent and name not in norms]:
        found.append(_cut_off(evidence, cut, 0, "is trainable, but its parameters get no gradient", "warning", ()))
    zero = [name for name in evidence.layers if name in norms and late(norms[name].dropna()).max() == 0]
    # A loss that has reached zero, as a hinge can, gives no gradient to anything.
    fitted = len(zero) == norms.shape[1] and (evidence.has_learned or not len(evidence.curves.loss))
    if zero and not (fitted and norms.max(axis=None) > 0):
        step = onset(norms[zero[-1]].dropna() == 0)
        # Behind a layer that starts at zero, the gradient arrives only after the first updates.
        severity = "warning" if len(norms) >= limits["steps"] else "info"
        what = f"has a gradient of exactly zero from step {step} on"
        found.append(_cut_off(evidence, zero, step, what, severity, _STARVING))
    return found


def _cut_off(
    evidence: Evidence, layers: list[str], step: int, what: str, severity: str, causes: tuple[str, ...]
) -> Finding:
    """Names the last of the layers that run: the break lies just behind it."""
    ran = set(evidence.forward["target"])
    target = ([name for name in layers if name in ran] or layers)[-1]
    text = f"{target} {what}.{also([name for name in reversed(layers) if name != target])}"
    advice = "Look behind it for a detach(), no_grad(), an output that is not used, or a factor of zero."
    if len(ran) > 1 and target not in ran and not causes:
        advice = "It seems never to be called. Use it in forward, remove it, or turn off its requires_grad."
    arriving = evidence.rows("grad_output")
    if late(arriving["norm"][arriving["target"] == target]).max() > 0 and (not causes or layers == evidence.layers):
        advice = "Its output has one. Look for a zero_grad() between backward() and step(), or for detached weights."
    everything = evidence.changes["target"].tolist()
    hook = evidence.hook_on(layers, ("output",), ("bypass", "zero"))
    hook = hook or evidence.hook_on(everything, GRADIENTS, ("zero",))
    hook = hook or evidence.hook_on([t for t in everything if target.startswith(f"{t}.")], ("output",), ("bypass",))
    if hook:
        advice = f"The hook '{hook}' does this. Remove it if that is not meant."
        return Finding("no_gradient", "info", target, step, text, advice, fixes.without_hook(evidence, hook))
    return Finding("no_gradient", severity, target, step, text, advice, causes=causes)


def _norms(rows: pd.DataFrame) -> pd.DataFrame:
    """Step by module: the norm of all its tensors together."""
    rows = rows[rows["op"] == ""]
    return (rows["norm"] ** 2).groupby([rows.index, rows["target"]]).sum().unstack() ** 0.5


def _by_depth(evidence: Evidence) -> pd.DataFrame:
    """Step by layer, from the input to the output. A gradient of zero is another rule's matter."""
    if not evidence.recorded & {"grad_output", "param_grad"} and evidence.config.get("mode") != "eval":
        raise needs("the gradient at each layer", _SPEC)
    norms = _norms(evidence.rows("grad_output"))
    if len(set(evidence.layers) & set(norms)) < 2:
        weights = evidence.rows("param_grad")
        norms = _norms(weights[weights["shape"].str.contains("x")])
    norms = norms.where(norms > 0).dropna(axis=1, how="all")
    return norms[[name for name in evidence.layers if name in norms and name != "."]]


def _across_depth(evidence: Evidence, rule: str, norms: pd.DataFrame, ratio: pd.Series, limit: float) -> list[Finding]:
    if ratio.empty or norms.shape[1] < 2:
        return []
    lasts = ratio.median() > limit
    if not lasts and ratio.iloc[0] <= limit:
        return []
    over = ratio.index[ratio > limit]
    typical = norms.loc[over[0]].dropna()
    if len(typical) < 2:
        return []
    vanishes = rule == "vanishing_gradient"
    first, last = typical.index[0], typical.index[-1]
    whole = typical[last] / typical[first] if vanishes else typical[first] / typical[last]
    text = (
        f"The gradient's norm is {typical[last]:.2g} at {last} and {typical[first]:.2g} at {first}: "
        f"{_factor(whole)} times {'smaller' if vanishes else 'larger'} across {len(typical)} layers."
    )
    target, advice, overrides = first, _RESCALE, fixes.initialisation(evidence)
    # The running maximum from the input's side passes over faint side branches.
    jumps = np.log(typical.cummax() if vanishes else typical[::-1].cummax()[::-1]).diff(-1).abs().dropna()
    if len(typical) > 2 and jumps.max() > max(0.6 * jumps.sum(), np.log(limit) / 2):
        target = jumps.idxmax()
        behind = typical.index[typical.index.get_loc(target) + 1]
        text += f" A factor of {_factor(np.exp(jumps.max()))} lies between {behind} and {target}."
        advice = f"Check the scale of the weights of {behind}, and of what lies between the two."
    if hook := evidence.hook_on(evidence.changes["target"].tolist(), GRADIENTS[:2], ("scale", "clip", "apply")):
        advice, overrides = f"The hook '{hook}' changes this gradient. Check it.", fixes.without_hook(evidence, hook)
    # An optimizer that rescales its steps, as Adam does, can train through it.
    harmless = evidence.has_learned and not (lasts and ratio.iloc[0] > limit and ratio.median() > 10 * limit)
    if not lasts:
        text += f" Training evened it out: the median ratio is {ratio.median():.3g}."
        harmless = harmless or ratio.iloc[0] < limit**2
    causes = ("input_scale", "saturated_units", "dead_units", "update_ratio")
    return [Finding(rule, "info" if harmless else "warning", target, int(over[0]), text, advice, overrides, (), causes)]


def _factor(value: float) -> str:
    return f"{value:,.0f}" if value < 1e6 else f"{value:.1e}"


def _within(evidence: Evidence, limit: float) -> list[Finding]:
    """Growth inside one module, as through a recurrent layer's time steps, shows only in the size of the gradients."""
    norms, arriving = _norms(evidence.rows("param_grad")), _norms(evidence.rows("grad_output"))
    last = [name for name in evidence.layers if name in arriving][-1:]
    if norms.empty or not last:
        return []
    step, first = int(norms.index[0]), norms.iloc[0]
    given = arriving[last[0]].get(step, np.nan)  # large if the loss is a sum, or its targets are large
    if not (first.max() > limit and first.max() > 10 * limit * given):
        return []
    outputs = evidence.forward
    swollen = outputs["target"][(outputs["std"] > limit**0.5) & outputs["target"].isin(first.index)]
    target = swollen.iloc[0] if len(swollen) else first.idxmax()
    text = (
        f"The gradient has norm {given:.2g} at the model's output, but {first[target]:.2g} at the weights of {target}."
    )
    advice = "Start its weights smaller, or orthogonal if it is recurrent, and clip the gradient."
    overrides, causes = fixes.setting(evidence, "trainer.clip_norm", 1), ("input_scale", "saturated_units")
    return [Finding("exploding_gradient", "warning", target, step, text, advice, overrides, causes=causes)]


def _over_time(evidence: Evidence, limit: float) -> list[Finding]:
    norms = _norms(evidence.rows("param_grad"))
    total = (norms**2).sum(axis=1) ** 0.5
    total = total[total > 0]
    if len(total) < 2:
        return []
    growth = total / total.iloc[0]
    loss = evidence.curves.peak_loss
    if len(loss):  # The gradient also grows when a network leaves a plateau, but then the loss falls.
        at_step = loss.reindex(total.index, method="ffill")
        over = (growth > limit) & (at_step > evidence.first_loss + 2 * abs(evidence.first_loss))
    else:
        over = (growth > limit**2) & (ending(growth).median() > limit)
    # One step of it, with no lasting effect, is a spike.
    if not over.any() or (over.sum() == 1 and not over.iloc[-1] and len(total) > 20 and over.idxmax() > 10):
        return []
    peak = total[over].idxmax()
    text = (
        f"The gradient's norm grew from {total.iloc[0]:.3g} at step {total.index[0]} to {total[peak]:.3g} at step "
        f"{peak}, and is largest at {norms.loc[peak].idxmax()}."
    )
    advice, overrides = "Lower the learning rate, or clip the gradient.", fixes.learning_rate(evidence, 0.1)
    overrides += fixes.setting(evidence, "trainer.clip_norm", 1) if not evidence.setting("trainer.clip_norm") else ()
    target, causes = norms.loc[peak].idxmax(), ("input_scale", "update_ratio")
    return [Finding("exploding_gradient", "warning", target, int(over.idxmax()), text, advice, overrides, (), causes)]
