"""The metrics that rules read, under whichever usual name a loop logged them, averaged down to a bounded length."""

import collections
import dataclasses
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd

from runner.trace import scan, schema

MOST_POINTS = 20_000
_NAME = re.compile(
    r"(?:(train|training)|(val|valid|validation|test|eval))?[_/.]?(loss|accuracy|acc|lr|learning_rate)(?:_step)?"
)
_SAME = {"acc": "accuracy", "learning_rate": "lr"}
_MERGE = {"step": "min", "total": "sum", "count": "sum", "peak": "max"}


@dataclasses.dataclass(frozen=True)
class Curves:
    """Finite values by step. In a very long run, a point stands for the stretch that begins at its step."""

    loss: pd.Series
    peak_loss: pd.Series  # the highest of each stretch
    eval_loss: pd.Series
    accuracy: pd.Series
    lr: pd.Series
    bad_loss: float  # the first step whose training loss is not finite, or inf
    bad_eval_loss: float


def read(run: Path, stop: int | None) -> Curves:
    held: dict[str, pd.DataFrame] = {}
    widths: dict[str, int] = collections.defaultdict(lambda: 1)
    sources: dict[str, str] = {}  # of `val_loss` and `test_loss`, the first seen
    bad = {"loss": math.inf, "eval_loss": math.inf}
    where = scan.Filter({"name": lambda name: _NAME.fullmatch(name.lower()) is not None}, stop=stop)
    for part in scan.scan(run, schema.METRICS_FOLDER, ["step", "phase", "name", "value"], where):
        for (phase, name), rows in part.to_pandas().groupby(["phase", "name"], sort=False):
            curve = _curve_of(name, phase)
            if sources.setdefault(curve, name) != name:
                continue
            finite = np.isfinite(rows["value"])
            if curve in bad and not finite.all():
                bad[curve] = min(bad[curve], int(rows["step"][~finite].min()))
            value = rows["value"][finite]
            points = pd.DataFrame({"step": rows["step"][finite], "total": value, "count": 1, "peak": value})
            points = pd.concat([held[curve], points]) if curve in held else points
            while len(points) > MOST_POINTS and len(points := _merged(points, widths[curve])) > MOST_POINTS // 2:
                widths[curve] *= 2
            held[curve] = points

    def series(curve: str, peak: bool = False) -> pd.Series:
        if curve not in held:
            return pd.Series(dtype=float)
        points = _merged(held[curve], widths[curve]).set_index("step")
        found = points["peak"] if peak else points["total"] / points["count"]
        return found[found.index < bad["loss"]]

    others = {name: series(name) for name in ("loss", "eval_loss", "accuracy", "lr")}
    return Curves(**others, peak_loss=series("loss", peak=True), bad_loss=bad["loss"], bad_eval_loss=bad["eval_loss"])


def _curve_of(name: str, phase: str) -> str:
    match = _NAME.fullmatch(name.lower())
    assert match
    held_out = match[2] or (phase == "eval" and not match[1])
    return ("eval_" if held_out else "") + _SAME.get(match[3], match[3])


def _merged(points: pd.DataFrame, width: int) -> pd.DataFrame:
    return points.groupby(points["step"].to_numpy() // width).agg(_MERGE)
