"""Units that pass no gradient: rectifiers that never fire, and squashing functions pinned at their ends."""

import dataclasses
from collections.abc import Iterator

import pandas as pd

from runner.analysis.rules import fixes
from runner.analysis.rules.evidence import Evidence, ending, late, onset, width_of
from runner.analysis.rules.finding import Finding, Limits, MissingDataError, also, needs
from runner.analysis.rules.sample import SITE

RECTIFIERS = ("relu", "relu6", "clamp", "clamp_min")
SQUASHERS = ("tanh", "sigmoid", "hardsigmoid", "lstm", "gru", "rnn", "lstmcell", "grucell", "rnncell")
_SPEC = '{target: "**", op: [relu, tanh, sigmoid], kind: output, stats: [dead_frac, saturated_frac], every: 10}'
_RAW_LOGITS = "Remove that ReLU: the loss expects raw logits."
_CAUSES = ("input_scale", "update_ratio", "exploding_gradient", "vanishing_gradient", "loss_spike")


@dataclasses.dataclass(frozen=True)
class Activation:
    """One call of an activation module or function."""

    target: str
    op: str
    call: int
    function: str  # the op, or the class in lower case
    name: str  # in words
    layer: str  # the layer that feeds it
    is_last: bool  # no layer follows
    units: int
    rows: pd.DataFrame

    @property
    def place(self) -> str:
        """A function has no path of its own, so it goes by the layer that feeds it."""
        return self.layer or self.target if self.op or self.target == "." else self.target


def dead_units(evidence: Evidence, limits: Limits) -> list[Finding]:
    rectifiers = [each for each in _activations(evidence, RECTIFIERS, "dead_frac") if each.rows["min"].min() == 0]
    found, hidden = [], []
    for each in rectifiers:
        dead = each.rows["dead_frac"].groupby(level=0).min()
        share = _last_checks(dead).min()
        if each.is_last and evidence.classifies and share > 0 and share >= limits["output_fraction"]:
            found.append(_dead_outputs(evidence, each, dead))
        elif each.is_last and evidence.classifies and not share and each.function == "relu":
            text = f"No output unit has died, but a ReLU on the logits can kill whole classes: {each.name}."
            found.append(Finding("dead_units", "info", each.place, 0, text, _RAW_LOGITS, _bypass(evidence, each)))
        elif share > 0 and share >= limits["fraction"] and not _merely_sparse(each, limits["firings"]):
            hidden.append((each, dead))
    if hidden:
        found.append(_dead_hidden(evidence, hidden, limits))
    if not found:
        _check_recorded(evidence, "dead_frac")
    return found


def saturated_units(evidence: Evidence, limits: Limits) -> list[Finding]:
    pinned = []
    for each in _activations(evidence, SQUASHERS, "saturated_frac"):
        share = each.rows["saturated_frac"].groupby(level=0).mean()
        bounded = max(each.rows["max"].max(), -each.rows["min"].min()) <= 1  # an LSTM's cell state is not
        from_start = share.iloc[0] >= limits["fraction"]
        # A confident classifier's last sigmoid is meant to saturate.
        confident = (
            each.is_last and not from_start and not ending(evidence.curves.loss).mean() > 0.8 * evidence.first_loss
        )
        if bounded and (from_start or late(share).median() >= limits["fraction"]) and not confident:
            pinned.append((each, share, from_start))
    if not pinned:
        _check_recorded(evidence, "saturated_frac")
        return []
    worst, share, from_start = max(pinned, key=lambda found: found[2])
    text = (
        f"Values of {worst.name} lie in its flat ends, where no gradient passes: {share.iloc[0]:.0%} of them at "
        f"first, and {late(share).median():.0%} in the second half of the run."
    )
    text += also([each.place for each, _, _ in pinned if each.place != worst.place])
    advice = f"Shrink the weights or the input of {worst.layer or 'the layer before it'}, or normalise its output."
    overrides = fixes.initialisation(evidence) if from_start else fixes.learning_rate(evidence, 0.1)
    advice = advice if from_start else "Training drove them there. Lower the learning rate, or add normalisation."
    severity = "info" if evidence.has_learned and (not from_start or evidence.setting("weights")) else "warning"
    step = int((share >= limits["fraction"]).idxmax())
    return [Finding("saturated_units", severity, worst.place, step, text, advice, overrides, causes=_CAUSES[:3])]


def _dead_outputs(evidence: Evidence, last: Activation, dead: pd.Series) -> Finding:
    units, share = last.units, _last_checks(dead).min()
    text = (
        f"{round(share * units)} of the {units} output units are {_always_zero(dead)}. The cause is a ReLU on the "
        f"logits: {last.name}. A class that is stuck below zero gets no gradient, and cannot recover."
    )
    advice = _RAW_LOGITS
    if evidence.setting("trainer.compile") and not _bypass(evidence, last):
        advice += " For a spec that bypasses it, diagnose a run with trainer.compile=false."
    severity = "error" if len(dead) > 1 else "warning"
    return Finding("dead_units", severity, last.place, onset(dead >= share), text, advice, _bypass(evidence, last))


def _dead_hidden(evidence: Evidence, hidden: list[tuple[Activation, pd.Series]], limits: Limits) -> Finding:
    # A layer that is dead starves those behind it, so the first of the worst is the one to look at.
    most = max(_last_checks(dead).min() for _, dead in hidden)
    worst, dead = next(found for found in hidden if _last_checks(found[1]).min() >= 0.8 * most)
    share = _last_checks(dead).min()
    step = onset(dead >= limits["fraction"])
    text = f"{share:.0%} of the units of {worst.name} are {_always_zero(dead)}."
    text += also([each.place for each, _ in hidden if each.place != worst.place])
    # Deep in a fresh network all samples look alike, so that half of the units are off by chance. But then half of
    # the values are zero too, give or take the spread of that many coin tosses; a fault makes it more.
    chance = 0.5 + max(2.5 * 0.5 / worst.units**0.5, 0.1)
    born_dead = dead.iloc[0] >= limits["fraction"] and worst.rows["zero_frac"].iloc[0] > chance
    if worst.is_last:
        advice, overrides = "Remove that ReLU from the output.", _bypass(evidence, worst)
    elif dead.iloc[0] >= limits["fraction"]:
        advice = f"They were dead from the start. Check the bias and weights of {worst.layer or 'the layer before'}."
        overrides = fixes.initialisation(evidence)
    else:
        advice = "They died in training. Lower the learning rate, warm it up, or use a leaky ReLU."
        overrides = fixes.learning_rate(evidence, 0.1)
    killed = share - dead.iloc[0] >= limits["fraction"] / 2 and not evidence.has_learned
    harmless = not (born_dead or killed or most >= limits["severe"])
    severity = "error" if most == 1 else "info" if harmless else "warning"
    return Finding("dead_units", severity, worst.place, step, text, advice, overrides, causes=_CAUSES)


def _last_checks(dead: pd.Series) -> pd.Series:
    """The last quarter of the checks; or three, as far as the second half of the run has that many."""
    return late(dead).iloc[-max(len(dead) // 4, 3) :]


def _always_zero(dead: pd.Series) -> str:
    checks = len(_last_checks(dead))
    return "zero for the whole batch" + (f" at each of the last {checks} checks" if checks > 1 else "")


def _merely_sparse(activation: Activation, firings: float) -> bool:
    """If even the units that fire do so only once or twice in a batch, the silent ones may fire in the next."""
    rows = late(activation.rows)
    alive = rows[rows["dead_frac"] < 1]
    if len(alive) <= len(rows) / 2:
        return False
    units = activation.units * (1 - alive["dead_frac"])
    return bool(((1 - alive["zero_frac"]) * alive["numel"] / units).median() < firings)


def _bypass(evidence: Evidence, each: Activation) -> fixes.Overrides:
    if each.target == "." and not each.op:
        return ()
    op = {"op": each.op} if each.op else {}
    spec = fixes.hook(evidence, "no_relu", each.target, **op, call=each.call, action="bypass")
    return spec + (("trainer.compile=false",) if spec and evidence.setting("trainer.compile") else ())


def _activations(evidence: Evidence, functions: tuple[str, ...], statistic: str) -> Iterator[Activation]:
    """In forward order. Those that a hook bypasses or zeroes on purpose are left out."""
    rows, forward = evidence.rows("output"), evidence.forward
    if statistic == "dead_frac" and rows[statistic].isna().all():  # a tensor of zeros speaks for itself
        rows = rows.assign(dead_frac=(rows["zero_frac"] == 1).astype(float))
    rows = rows[rows[statistic].notna()]
    by_site = rows.groupby(SITE).indices
    changes = evidence.changes[evidence.changes["action"].isin(["bypass", "zero"])]
    changed = set(changes[changes["kind"] == "output"][["target", "op", "call"]].itertuples(index=False, name=None))
    calls = list(forward[[*SITE, "module"]].itertuples(index=False, name=None))
    layers = set(evidence.layers) - {"."}
    last = max((i for i, call in enumerate(calls) if call[0] in layers and not call[1]), default=len(calls))
    modules = {call[0] for call in calls if not call[1] and call[4].lower() in functions}
    layer, layer_class, ends_in_one = "", "", False
    for index, (target, op, call, slot, module) in enumerate(calls):
        if target in layers and not op:
            layer, layer_class = target, module
        # Compiled code hides its functions, but a ReLU at its very end shows in the model's output.
        is_hidden = target == "." and not op and statistic == "dead_frac" and index > last and not ends_in_one
        is_match = op in functions and target not in modules if op else module.lower() in functions
        ends_in_one = ends_in_one or (is_match and index > last)
        if (is_match or is_hidden) and (target, op, call) not in changed and (target, op, call, slot) in by_site:
            owner = "the model" if target == "." else target
            name = f"{op} (call {call} in {owner})" if op else f"{target} (call {call})" if call else owner
            name = "the model's output" if is_hidden and not is_match else name
            name += f" after {layer}" if layer and layer != target else ""
            own = rows.iloc[by_site[target, op, call, slot]]
            units = width_of(own["shape"].iloc[0], channels_first=layer_class.endswith("1d"))
            yield Activation(target, op, call, op or module.lower(), name, layer, index > last, units, own)


def _check_recorded(evidence: Evidence, statistic: str) -> None:
    outputs = evidence.rows("output")
    if outputs[statistic].isna().all():
        raise needs("the activations' dead_frac and saturated_frac", _SPEC)
    notes = [str(note.get("reason")) for note in evidence.run.record["notes"] if isinstance(note, dict)]
    names = set(outputs["module"].str.lower().unique())
    if any("cannot be right under torch.compile" in note for note in notes) and not names & {*RECTIFIERS, *SQUASHERS}:
        raise MissingDataError("torch.compile hides activations that are functions. Run hooks=health without it.")
