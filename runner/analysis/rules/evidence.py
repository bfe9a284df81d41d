"""What the rules look at: a sample of one run's rows, its curves, and the shape of its network."""

import functools
import math
from typing import Any, TypeVar

import pandas as pd

from runner.analysis.rules import curves, sample
from runner.analysis.rules.sample import SITE
from runner.trace.stored import Run

Stepped = TypeVar("Stepped", pd.Series, pd.DataFrame)
_READING = ("log", "save")


class Evidence:
    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config
        probe = run.record.get("probe_step")
        stop = probe if isinstance(probe, int) else None
        self.survey = sample.survey(run.path, stop)
        self.curves = curves.read(run.path, stop)
        self.trains = self.config.get("mode", "train") == "train"
        rows = sample.rows_of(run.path, self.survey.steps(), stop)
        self.is_half = self.setting("trainer.precision") == "fp16" or bool((rows["dtype"] == "float16").any())
        self.recorded = set(rows["kind"].unique())
        self.changes = rows[~rows["action"].isin(_READING)].drop_duplicates(["hook", *SITE, "kind"])
        if (training := rows["phase"] == "train").any():
            rows = rows[training]
        # Once the loss is lost, the rest is wreckage; and an overflow says nothing of a gradient's usual size.
        rows = rows[rows["step"] <= self.curves.bad_loss]
        overflows = rows["step"][rows["kind"].isin(sample.GRADIENTS) & (rows["nan_count"] + rows["inf_count"] > 0)]
        rows = rows[~(rows["kind"].isin(sample.GRADIENTS) & rows["step"].isin(overflows.unique()))]
        rows = rows[(rows["nan_count"] == 0) & (rows["inf_count"] == 0) & (rows["numel"] > 0)]
        self._kinds = {kind: _one_per_tensor(group) for kind, group in rows.groupby("kind")}
        self._nothing = rows.iloc[:0].set_index("step")

    def rows(self, kind: str) -> pd.DataFrame:
        """Indexed by step, in firing order. Each tensor comes once, as the last action left it."""
        return self._kinds.get(kind, self._nothing)

    def setting(self, key: str) -> Any:
        node: Any = self.config
        for name in key.split("."):
            node = node.get(name) if isinstance(node, dict) else None
        return node

    def never_fired(self, kind: str, reason: str) -> list[tuple[str, str]]:
        """The module and name of each parameter whose `kind` was never seen, for a reason with these words."""
        entries = [each for each in self.run.record["never_fired"] if isinstance(each, dict)]
        paths = [str(e.get("target")) for e in entries if e.get("kind") == kind and reason in str(e.get("reason"))]
        return [(path.rpartition(".")[0] or ".", path.rpartition(".")[2]) for path in dict.fromkeys(paths)]

    def hook_on(self, targets: list[str], kinds: tuple[str, ...], actions: tuple[str, ...]) -> str:
        """The name of a hook that changes one of these tensors on purpose, or ''."""
        rows = self.changes
        found = rows["hook"][rows["target"].isin(targets) & rows["kind"].isin(kinds) & rows["action"].isin(actions)]
        return str(found.iloc[0]) if len(found) else ""

    @functools.cached_property
    def forward(self) -> pd.DataFrame:
        """The first row of each output, in the order of one forward pass."""
        rows = self.rows("output")
        if rows.empty:
            return rows
        return rows.loc[[rows.index.value_counts(sort=False).idxmax()]].drop_duplicates(SITE)

    @functools.cached_property
    def layers(self) -> list[str]:
        """The modules that own parameters, from the input to the output, as far as the rows tell."""
        owners = [name for kind in ("param_grad", "param", "update") for name in self.rows(kind)["target"].unique()]
        owners += [module for module, _ in self.never_fired("param_grad", "")]
        backward = self.rows("grad_output")
        backward = backward["target"][backward["op"] == ""].unique()[::-1].tolist()
        order = self.forward["target"][self.forward["op"] == ""].unique().tolist()
        if not owners:  # a weighted layer is known by its class alone
            rows = pd.concat([self.forward, self.rows("grad_output")])
            owners = rows["target"][rows["module"].str.contains("Linear|Conv|Embedding|LSTM|GRU|RNN")].tolist()
        wanted = dict.fromkeys(owners)
        for before, name in zip([None, *backward], backward):  # those whose output was not recorded
            if name not in order:
                order.insert(order.index(before) + 1 if before else 0, name)
        return [name for name in dict.fromkeys([*order, *wanted]) if name in wanted]

    @functools.cached_property
    def result(self) -> pd.DataFrame:
        """The rows of the last layer's output, or else of its gradient: both have the predictions' shape."""
        for kind in ("output", "grad_output"):
            rows = self.rows(kind)
            rows = rows[(rows["op"] == "") & (rows["target"] != ".")]
            if called := [name for name in self.layers if name in set(rows["target"].unique())][-1:]:
                rows = rows[rows["target"] == called[0]]
                return rows[~rows.index.duplicated()]
        return self._nothing

    @functools.cached_property
    def classifies(self) -> bool:
        """Whether the outputs are class scores: through a softmax, their gradients sum to zero."""
        if len(self.curves.accuracy):
            return True
        gradient, output = (rows[rows["target"] == "."] for rows in (self.rows("grad_output"), self.rows("output")))
        gradient, output = gradient[(gradient["numel"] > 1) & (gradient["norm"] > 0)], output[output["op"] == ""]
        balanced = gradient["mean"].abs() * gradient["numel"] < 1e-4 * gradient["norm"]
        negative = len(output) and ((output["max"] <= 0) & (output["min"] < 0)).all()
        log_probabilities = negative and len(gradient) and gradient["max"].max() <= 0
        return bool((len(gradient) and balanced.iloc[0]) or log_probabilities)

    @functools.cached_property
    def first_loss(self) -> float:
        """The level at which the loss began. NaN if none was logged."""
        batch = self.batch_sizes.median() if len(self.batch_sizes) else 16
        return float(self.curves.loss.iloc[: math.ceil(32 / batch)].mean())

    @functools.cached_property
    def batch_sizes(self) -> pd.Series:
        """How many predictions each sampled step's loss is a mean of."""
        rows = self.result
        if len(rows):
            widths = rows["shape"].map({shape: width_of(shape) for shape in rows["shape"].unique()})
            return (rows["numel"] / widths).clip(lower=1)
        size = self.setting("trainer.batch_size")
        return pd.Series([size] if isinstance(size, int) and size > 0 else [], dtype=float)

    @functools.cached_property
    def has_learned(self) -> bool:
        """Whether training reached a good fit, which makes a doubtful sign harmless."""
        loss, accuracy = self.curves.loss, self.curves.accuracy
        if len(accuracy):
            return bool(ending(accuracy).mean() >= 0.9 and not ending(loss).mean() > 1)
        return bool(len(loss) and 0 <= ending(loss).mean() <= 0.15 * self.first_loss)

    @property
    def is_warming_up(self) -> bool:
        lr = self.curves.lr
        return bool(len(lr) > 2 and lr.is_monotonic_increasing and lr.iloc[-1] > lr.iloc[-2])


def late(values: Stepped) -> Stepped:
    """The second half of the steps."""
    return values[values.index >= (values.index.min() + values.index.max()) / 2] if len(values) else values


def ending(curve: pd.Series) -> pd.Series:
    return curve.iloc[-max(len(curve) // 10, min(len(curve) // 2, 5), 1) :]


def onset(holds: pd.Series) -> int:
    """The step from which something has held without a break."""
    broken = holds.index[~holds.to_numpy()]
    since = holds.index[holds.index > broken.max()] if len(broken) else holds.index
    return int(since[0] if len(since) else holds.idxmax())


def width_of(shape: str, channels_first: bool = False) -> int:
    """The number of units of an activation: channels for images, else the last dimension."""
    sizes = [int(size) if size.isdecimal() and len(size) < 19 else 1 for size in shape.split("x")]
    return max(1, sizes[1] if len(sizes) > 3 - channels_first else sizes[-1] if len(sizes) > 1 else 1)


def _one_per_tensor(rows: pd.DataFrame) -> pd.DataFrame:
    """Several specs may each write a row for one tensor, with different statistics."""
    return rows.groupby(["step", "micro", *SITE], sort=False).last().reset_index().set_index("step")
