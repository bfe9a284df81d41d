"""What the loss curves alone show."""

import math

import numpy as np
import pandas as pd

from runner.analysis.rules import fixes
from runner.analysis.rules.evidence import Evidence, ending, onset, width_of
from runner.analysis.rules.finding import Finding, Limits, MissingDataError

_WINDOW = 20  # the steps before a spike that set its baseline
_IN_THE_NETWORK = (
    *("input_scale", "update_ratio", "exploding_gradient", "vanishing_gradient", "saturated_units", "dead_units"),
    *("no_gradient", "not_updated", "loss_spike", "nonfinite"),
)


def loss_spike(evidence: Evidence, limits: Limits) -> list[Finding]:
    loss, peak = _training_loss(evidence), evidence.curves.peak_loss
    if len(loss) < 2:
        return []
    sizes = evidence.batch_sizes
    usual = sizes.median() if len(sizes) else 16
    batch = sizes.reindex(loss.index).fillna(usual) if len(evidence.result) else pd.Series(usual, loss.index)
    # Means over a few steps show a lasting rise that the noise of small batches hides.
    blocks = loss.groupby(loss.index[np.arange(len(loss)) // 8 * 8]).mean().iloc[: len(loss) // 8]
    found = _spikes(evidence, loss, peak, batch, limits)
    found = found if len(found) else _spikes(evidence, blocks, blocks, 8 * usual, limits)
    if found.empty:
        return []
    step, (before, height) = int(found.index[0]), found.iloc[0]
    last = ending(loss).median()
    text = f"The loss jumped from about {before:.3g} to {height:.3g} at step {step}, and ended at {last:.3g}."
    text += f" It jumped at {len(found)} steps in all." if len(found) > 1 else ""
    advice = "Look at that step's batch and learning rate. Clipping the gradient limits the damage."
    clipped = evidence.setting("trainer.clip_norm")
    overrides = fixes.learning_rate(evidence, 0.1) if clipped else fixes.setting(evidence, "trainer.clip_norm", 1)
    return [Finding("loss_spike", "warning", ".", step, text, advice, overrides, causes=_IN_THE_NETWORK[:3])]


def _spikes(
    evidence: Evidence, loss: pd.Series, peak: pd.Series, batch: "pd.Series | float", limits: Limits
) -> pd.DataFrame:
    """A spike stands out from the recent noise, and is large on the scale on which the loss began."""
    level = loss.rolling(_WINDOW, min_periods=1).median().shift()
    noise = peak.rolling(_WINDOW, min_periods=1).max().shift() - level
    jump, scale = peak - level, np.maximum(abs(evidence.first_loss), level.abs())
    # One hard sample can cost several times the initial loss, which a small batch does not average away.
    least = scale * np.maximum(limits["rise"], 16 / batch)
    settled = np.arange(len(loss)) >= _WINDOW // 2
    spikes = (jump > limits["factor"] * noise) & (jump > least * np.where(settled, 1, 20))
    return pd.DataFrame({"before": level, "height": peak})[spikes]


def loss_stalled(evidence: Evidence, limits: Limits) -> list[Finding]:
    loss = _training_loss(evidence)
    steps = loss.index[-1] - loss.index[0] + 1 if len(loss) else 0
    if steps < limits["steps"] or len(loss) < 5 or evidence.is_warming_up or evidence.has_learned:
        return []
    tail = loss.iloc[-max(len(loss) // 4, 2) :]
    # The first batch may have been an easy one. But a loss that blew up at once is no start to measure from.
    first, last = evidence.first_loss, tail.mean()
    first = next_few if 0 < (next_few := loss.iloc[:5].median()) - first < abs(first) else first
    expected = limits["improvement"] * min(1, steps / (4 * limits["steps"] or 1))  # less of a short run
    classes = width_of(evidence.result["shape"].iloc[0]) if len(evidence.result) and evidence.classifies else 0
    levels = np.array([loss.iloc[-2 * len(tail) : -len(tail)].median(), tail.median()])  # not just passing through
    at_chance = bool(classes) and bool((abs(levels / math.log(max(classes, 2)) - 1) < expected / 2).all())
    if not first or (first - last > expected * abs(first) and not at_chance):
        return []
    text = f"In {steps:,} steps the loss went from {first:.4g} to {last:.4g}."
    text += f" Guessing among {max(classes, 2)} classes gives {math.log(max(classes, 2)):.4g}." if at_chance else ""
    advice, overrides = (
        "Check that the labels match the inputs, and that the loss suits the outputs.",
        fixes.Overrides(),
    )
    ratios = evidence.rows("update")
    usual = ratios["ratio"][ratios["shape"].str.contains("x")].median()
    if 0 < usual < 2e-4 or usual > 2e-2:
        advice = f"Updates are {usual:.2g} of the weights. {'Raise' if usual < 1e-3 else 'Lower'} the learning rate."
        overrides = fixes.learning_rate(evidence, 2e-3 / usual)
    # Trained weights may have nothing left to gain.
    severity = "info" if evidence.setting("weights") and not at_chance else "warning"
    step = onset(loss.rolling(9, min_periods=1, center=True).median() > first - abs(first) / 2)  # it may have relapsed
    return [Finding("loss_stalled", severity, ".", step, text, advice, overrides, (), _IN_THE_NETWORK)]


def overfit(evidence: Evidence, limits: Limits) -> list[Finding]:
    loss, held_out = _training_loss(evidence), evidence.curves.eval_loss
    if len(loss) and held_out.empty and evidence.run.record["status"] == "finished":
        how = "Set dataset.test" if evidence.config else 'Log it, as in session.step({"val_loss": value})'
        raise MissingDataError(f"It needs the loss on held-out data. {how}.")
    if len(held_out) < 3 or len(loss) < 10:
        return []
    smooth = held_out.rolling(max(len(held_out) // 20, 1), min_periods=1, center=True).mean()
    best, lowest = int(smooth.idxmin()), smooth.min()
    last = held_out.iloc[-max(len(held_out) // 10, 2) :].min()
    fitted, scale = ending(loss).mean(), abs(evidence.first_loss)
    then = loss[loss.index <= best].iloc[-5:].mean()
    # Near zero, a loss can double while the predictions only grow more confident: so measure against the start.
    least = limits["rise"] * max(abs(lowest), scale / 2)
    swing = held_out.iloc[-3] - held_out.iloc[-1]  # a curve that has just fallen by more than it rose is only noisy
    rose = last - lowest > max(least, swing) and fitted < min(then, lowest, evidence.first_loss)
    memorised = last - fitted > limits["gap"] * scale and 0 <= fitted < last / 10
    if not (rose or memorised):
        return []
    text = f"The training loss fell to {fitted:.3g}, but the held-out loss ended at {held_out.iloc[-1]:.3g}"
    text += f", up from {lowest:.3g} at step {best}." if rose else "."
    advice = f"{'Stop earlier, use' if rose else 'Use'} more data, or regularise with weight decay or dropout."
    overrides = fixes.setting(evidence, "trainer.steps", best + 1) if rose else ()
    return [Finding("overfit", "warning", ".", best, text, advice, overrides)]


def _training_loss(evidence: Evidence) -> pd.Series:
    curves = evidence.curves
    if evidence.trains and curves.loss.empty and curves.bad_loss == math.inf and not evidence.config:
        raise MissingDataError(
            'It needs the loss. Log it, as in session.step({"loss": loss}). Under Lightning, return it from '
            "training_step; under Transformers, lower logging_steps."
        )
    return curves.loss if evidence.trains else curves.loss.iloc[:0]
