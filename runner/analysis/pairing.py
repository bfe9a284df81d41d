"""Walk two traces side by side, a few parts at a time, and pair the rows that describe the same tensor."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from runner.analysis.numbering import READING, Numbering
from runner.trace import scan
from runner.trace.stored import Run

TENSOR = ["phase", "target", "op", "kind", "call", "slot"]  # not `hook`: its name says nothing of the tensor
FORM = ["shape", "dtype"]
STATISTICS = ["norm", "mean", "std", "min", "max", "zero_frac", "nan_count", "inf_count"]
_OTHERS = ["step", "rank", "micro", "seq", "hook", "action", "amount"]
_FIRING = ["rank", "step", "micro", "tensor"]


class Block(NamedTuple):
    """The same steps of both runs."""

    a: pd.DataFrame  # row i of `a` and of `b` describe the same tensor
    b: pd.DataFrame
    alone: tuple[pd.DataFrame, pd.DataFrame]  # for each run, the firings that the other lacks


def blocks(a: Run, b: Run, stop: int, tensors: Numbering) -> Iterator[Block]:
    streams = [_parts(a, stop, tensors), _parts(b, stop, tensors)]
    held = [next(stream, None) for stream in streams]
    while present := [rows for rows in held if rows is not None]:
        # A part holds whole steps, so both runs are complete up to the earlier of the two ends.
        end = min(rows["position"].max() for rows in present)
        ready = [present[0][:0] if rows is None else rows[rows["position"] <= end] for rows in held]
        yield _pair(*ready)
        for side, rows in enumerate(held):
            if rows is not None:
                rest = rows[rows["position"] > end]
                held[side] = rest if len(rest) else next(streams[side], None)


def unequal(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """For each pair of rows and each compared column, whether they differ. NaN equals NaN."""
    columns = {name: np.asarray(a[name].array != b[name].array) for name in FORM}
    for name in STATISTICS:
        x, y = a[name].to_numpy(float), b[name].to_numpy(float)
        columns[name] = (x != y) & ~(np.isnan(x) & np.isnan(y))
    return pd.DataFrame(columns)


def _parts(run: Run, stop: int, tensors: Numbering) -> Iterator[pd.DataFrame]:
    for part in scan.scan(run.path, columns=[*TENSOR, *_OTHERS, *FORM, *STATISTICS], where=scan.Filter(stop=stop)):
        rows = part.drop_columns(TENSOR).to_pandas().assign(tensor=tensors.of(part))
        rows = rows.assign(position=rows["rank"] * 2**40 + rows["step"], reads=rows["action"].isin(READING))
        yield rows.sort_values(["position", "seq"], kind="stable")


def _firings(rows: pd.DataFrame) -> pd.DataFrame:
    """Each time that a tensor came by: the first and last of its rows, one for each spec, and its turn in the step."""
    keys, index = rows[_FIRING].to_numpy(), np.arange(len(rows))
    starts = np.ones(len(rows), bool)
    starts[1:] = (keys[1:] != keys[:-1]).any(axis=1)
    # With no other tensor between, a second backward pass shows only by the first spec firing again on a new value.
    later = index[~starts]
    opener, row = rows.iloc[np.maximum.accumulate(index * starts)[later]], rows.iloc[later]
    again = np.asarray((opener["hook"].array == row["hook"].array) & (opener["action"].array == row["action"].array))
    starts[later] = again & (~row["reads"].to_numpy() | unequal(row, rows.iloc[later - 1]).any(axis=1).to_numpy())
    first = index[starts]
    firings = pd.DataFrame(keys[first], columns=_FIRING).assign(first=first, last=index[np.roll(starts, -1)])
    return firings.assign(turn=firings.groupby(_FIRING).cumcount())


def _pair(a: pd.DataFrame, b: pd.DataFrame) -> Block:
    both = _firings(a).merge(_firings(b), "outer", on=[*_FIRING, "turn"], suffixes=("_a", "_b"), sort=True)
    ends = ["first_a", "last_a", "first_b", "last_b"]
    both[ends] = both.groupby(_FIRING)[ends].ffill()  # a turn that only one run took meets the other's last
    first_a, last_a, first_b, last_b = both[ends].dropna().to_numpy(np.int64).T
    # Compare the tensors as the last spec leaves them, unless both runs saw them arrive different.
    arrived = a["reads"].to_numpy()[first_a] & b["reads"].to_numpy()[first_b]
    arrived &= (first_a != last_a) | (first_b != last_b)
    arrived[arrived] = unequal(a.iloc[first_a[arrived]], b.iloc[first_b[arrived]]).any(axis=1).to_numpy()
    return Block(
        _with_changer(a, first_a, np.where(arrived, first_a, last_a)),
        _with_changer(b, first_b, np.where(arrived, first_b, last_b)),
        (_alone(a, both[both["first_b"].isna()][ends[:2]]), _alone(b, both[both["first_a"].isna()][ends[2:]])),
    )


def _with_changer(rows: pd.DataFrame, first: np.ndarray, last: np.ndarray) -> pd.DataFrame:
    """The rows at `last`; or, where a spec changed the tensor since `first`, its row, which has the same values."""
    changer = np.maximum.accumulate(np.where(rows["reads"], -1, np.arange(len(rows))))[last]
    return rows.iloc[np.where(changer >= first, changer, last)].reset_index(drop=True)


def _alone(rows: pd.DataFrame, ends: pd.DataFrame) -> pd.DataFrame:
    """With an `effect` column: 1 where a spec surely changed the tensor, 0 where none did, else 0.5."""
    first, last = ends.to_numpy(np.int64).T
    before, after = rows.iloc[first], _with_changer(rows, first, last)
    action, amount = after["action"].to_numpy(), after["amount"].to_numpy(float)
    sizes = after[["norm", "min", "max"]].abs().to_numpy(float)
    cases = [
        (after["reads"].to_numpy(), 0),
        (before["reads"].to_numpy(), unequal(before, after).any(axis=1).to_numpy()),
        (action == "scale", (amount != 1) & (sizes[:, 0] != 0)),
        (action == "noise", amount != 0),
        (action == "clip", 0.5 * np.isclose(sizes, amount[:, None], rtol=1e-2, atol=0).any(axis=1)),
    ]
    return after.assign(effect=np.select([when for when, _ in cases], [then for _, then in cases], 0.5))
