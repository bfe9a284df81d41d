"""Where two runs part: the first step and tensor, the config differences, and how the gap grows."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from runner.analysis import pairing
from runner.analysis.numbering import Numbering
from runner.errors import RunnerError
from runner.trace import scan, schema
from runner.trace.stored import Run

SIDES = ("a", "b")
_TOTALS = {"compared": "sum", "differing": "sum", "gap": "max"}


def compare(a: Run, b: Run) -> dict[str, Any]:
    """What `diff` prints, as plain data. Memory grows with the number of steps, not with the number of rows."""
    (steps_a, ranks_a), (steps_b, ranks_b) = _extent(a), _extent(b)
    stop = min(steps_a, steps_b)
    stop += a.record.get("probe_step") == b.record.get("probe_step") == stop  # a probe meets only another probe
    tensors = _Tensors()
    for block in pairing.blocks(a, b, stop, tensors.numbering):
        tensors.add(block)
    metrics = _metrics(a, stop).merge(_metrics(b, stop), on=["step", "phase", "name"], suffixes=("_a", "_b"))
    metrics = metrics.rename(columns={"value_a": "a", "value_b": "b"}).sort_values("step", kind="stable")
    apart = metrics[(metrics["a"] != metrics["b"]) & (metrics["a"].notna() | metrics["b"].notna())]
    first_metric = apart[:1].to_dict("records")[0] if len(apart) else None
    first, by_step = tensors.first(first_metric is not None), tensors.by_step()
    different = bool(first or first_metric or steps_a != steps_b or ranks_a != ranks_b)
    if not (different or len(by_step) or len(metrics)):
        raise RunnerError(
            f"{a.path} and {b.path} recorded no tensor and no metric in common, so nothing can be compared. "
            "Run both with the same hooks, such as hooks=full."
        )
    start = min((found["step"] for found in (first, first_metric) if found), default=None)
    return {
        "different": different,
        "a": {"path": str(a.path), "status": a.status, "steps": steps_a, "ranks": ranks_a, "only": tensors.only(0)},
        "b": {"path": str(b.path), "status": b.status, "steps": steps_b, "ranks": ranks_b, "only": tensors.only(1)},
        "compared": {"tensors": int(by_step["compared"].sum()), "metrics": len(metrics)},
        "first": first,
        "first_metric": first_metric,
        "config": _config_differences(a.config, b.config) if a.config and b.config else None,
        "growth": [] if start is None else _growth(by_step, metrics, start),
    }


class _Tensors:
    """What the blocks of two traces add up to."""

    def __init__(self) -> None:
        self.numbering = Numbering(pairing.TENSOR)
        self._steps: list[pd.DataFrame] = []
        self._shared: set[int] = set()
        self._alone: tuple[set[int], set[int]] = (set(), set())
        self._measured: list[dict[str, Any]] = []  # each block's first difference
        self._changes: list[tuple[float, str, dict[str, Any]]] = []  # effect, side and its first lone change

    def add(self, block: pairing.Block) -> None:
        unequal = pairing.unequal(block.a, block.b)
        differs = unequal.any(axis=1)
        pairs = pd.DataFrame({"step": block.a["step"], "compared": 1, "differing": differs})
        self._steps.append(pairs.assign(gap=np.where(differs, _gap(block.a, block.b), 0)).groupby("step").agg(_TOTALS))
        self._shared.update(block.a["tensor"].unique().tolist())
        if differs.any():
            at = _earliest(block.a[differs])
            columns = [name for name in unequal if unequal.at[at, name]]
            self._measured.append(self._difference(columns, a=block.a.loc[at], b=block.b.loc[at]))
        for side, seen, rows in zip(SIDES, self._alone, block.alone):
            seen.update(rows["tensor"].unique().tolist())
            for effect, changes in rows[rows["effect"] > 0].groupby("effect"):
                self._changes.append((effect, side, self._difference([], **{side: rows.loc[_earliest(changes)]})))

    def first(self, metrics_differ: bool) -> dict[str, Any] | None:
        """A change to a tensor that the other run did not record counts if it is sure, or if the runs do part."""
        first = min(self._measured, key=lambda found: _order(found, "a"), default=None)
        parted = metrics_differ or first is not None
        for effect, side, change in self._changes:
            if (effect == 1 or parted) and (first is None or _order(change, side) < _order(first, side)):
                first = change
        return first

    def by_step(self) -> pd.DataFrame:
        return pd.concat(self._steps).groupby("step").agg(_TOTALS) if self._steps else pd.DataFrame(columns=[*_TOTALS])

    def only(self, side: int) -> list[dict[str, Any]]:
        return [self.numbering.keys[number] for number in sorted(self._alone[side] - self._shared)]

    def _difference(self, columns: list[str], **rows: pd.Series) -> dict[str, Any]:
        row = next(iter(rows.values()))
        found: dict[str, Any] = {name: int(row[name]) for name in ("step", "rank", "micro")}
        found |= self.numbering.keys[row["tensor"]]
        shown = ["seq", "hook", "action", "amount", *pairing.FORM, *pairing.STATISTICS]
        for side in SIDES:
            found[side] = rows[side][shown].to_dict() if side in rows else None
            if found[side] and pd.isna(found[side]["amount"]):
                found[side]["amount"] = None
        return found | {"differs_in": columns}


def _earliest(rows: pd.DataFrame) -> Any:
    return rows.sort_values(["step", "seq", "rank"]).index[0]


def _order(found: dict[str, Any], side: str) -> tuple[int, int, int]:
    """Each run numbers its firings in its own way, so `side` says whose numbers to go by."""
    return found["step"], (found[side] or found["a"] or found["b"])["seq"], found["rank"]


def _gap(a: pd.DataFrame, b: pd.DataFrame) -> Any:
    """The largest relative difference: of the norm, or of mean, std, min or max against the largest magnitude."""
    x, y = (rows[["norm", "mean", "std", "min", "max"]].to_numpy(float) for rows in (a, b))
    with np.errstate(all="ignore"):
        scale = np.fmax(abs(x), abs(y))
        scale[:, 1:] = np.fmax(scale[:, 3], scale[:, 4])[:, None]
        gap = np.fmax.reduce(abs(x - y) / scale, axis=1, initial=0)
    return np.where(np.isfinite(x[:, 0]) == np.isfinite(y[:, 0]), gap, np.inf)


def _extent(run: Run) -> tuple[int, int]:
    """The numbers of steps, without the probe, and of ranks. A live or dead run's record lacks the first."""
    steps, ranks = run.record["steps"], run.record.get("ranks")
    ranks = ranks if isinstance(ranks, int) else 1
    for part in scan.scan(run.path, columns=["step", "rank"]):
        steps = max(steps, int(part["step"].to_numpy().max()) + 1)
        ranks = max(ranks, int(part["rank"].to_numpy().max()) + 1)
    for part in scan.scan(run.path, schema.METRICS_FOLDER, ["step"]):
        steps = max(steps, int(part["step"].to_numpy().max()) + 1)
    probe = run.record.get("probe_step")
    return min(steps, probe) if isinstance(probe, int) else steps, ranks


def _metrics(run: Run, stop: int) -> pd.DataFrame:
    key = ["step", "phase", "name"]
    rows = scan.read(run.path, schema.METRICS_FOLDER, [*key, "value"], scan.Filter(stop=stop)).to_pandas()
    return rows.drop_duplicates(key, keep="last")


def _growth(by_step: pd.DataFrame, metrics: pd.DataFrame, start: int) -> list[dict[str, Any]]:
    """The gap 0, 1, 2, 5, 10, 20, ... recorded steps after the runs part, and at the last."""
    curve = metrics[metrics["phase"] == "train"] if (metrics["phase"] == "train").any() else metrics
    name = "loss" if (curve["name"] == "loss").any() else next(iter(curve["name"]), None)
    values = curve[curve["name"] == name].drop_duplicates("step").set_index("step")
    steps = (by_step if len(by_step) else values).index
    steps = steps[steps >= start].tolist()
    offsets = {0, len(steps) - 1, *(digit * 10**power for power in range(10) for digit in (1, 2, 5))}
    growth = []
    for step in (steps[offset] for offset in sorted(offsets) if 0 <= offset < len(steps)):
        row: dict[str, Any] = {"step": step}
        if step in by_step.index:
            row |= {column: by_step.at[step, column].item() for column in _TOTALS}
        if step in values.index:
            row |= {"metric": name} | {side: float(values.at[step, side]) for side in SIDES}
        growth.append(row)
    return growth


def _config_differences(a: dict[str, Any], b: dict[str, Any]) -> list[dict[str, Any]]:
    """A side that lacks the key is left out of its entry, since null is a value."""
    flat = {"a": dict(_leaves(a)), "b": dict(_leaves(b))}
    return [
        {"key": key} | {side: flat[side][key] for side in SIDES if key in flat[side]}
        for key in flat["a"] | flat["b"]
        if not (key in flat["a"] and key in flat["b"] and _same(flat["a"][key], flat["b"][key]))
    ]


def _same(a: Any, b: Any) -> bool:
    return bool(a == b) or json.dumps(a) == json.dumps(b)  # the second for NaN


def _leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
