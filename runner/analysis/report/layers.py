"""One pass over a trace gives all that the heatmaps and the layer panel draw."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.analysis.numbering import PARAMETER_KINDS, READING, Numbering, layer_name, tensor_name
from runner.analysis.report.thinning import Envelopes, Histograms, Integers
from runner.trace import scan
from runner.trace.stored import Run

FORWARD_KINDS = ("input", "output")
_KEY = ["phase", "target", "module", "op", "kind", "call", "slot", "action"]
_NUMBERS = [
    "norm",
    "numel",
    "nan_count",
    "inf_count",
    "ratio",
    "dead_frac",
    "saturated_frac",
    "mean",
    "std",
    "min",
    "max",
]
_COLUMNS = [*_KEY, *_NUMBERS, "step", "hist", "hist_min", "hist_max"]
_BOTH = ("low", "high")
_MAIN = {"size": _BOTH, "ratio": _BOTH, "dead_frac": _BOTH, "saturated_frac": _BOTH, "nonfinite": ("high",)}
_DETAIL = {"mean": _BOTH, "std": _BOTH, "min": ("low",), "max": ("high",)}


def training_rows(run: Run) -> scan.Filter:
    """All but the probe, which is a pass over a few samples after training."""
    probe = run.record.get("probe_step")
    return scan.Filter(stop=probe if isinstance(probe, int) else None)


def summarise(run: Run, budget: int) -> dict[str, Any]:
    """In about `budget` characters. Ranks and micro-batches share their step's cell."""
    numbering, main, detail, histograms = Numbering(_KEY), Envelopes(_MAIN), Envelopes(_DETAIL), Histograms()
    recorded, not_finite = _Spans(), _Spans()
    first_broken: tuple[int, int] | None = None  # step and tensor
    rows = 0
    for part in scan.scan(run.path, columns=_COLUMNS, where=training_rows(run)):
        part = part.filter(pc.greater_equal(part["step"], 0)) if part["step"].to_numpy().min() < 0 else part
        if not part.num_rows:
            continue
        part = part.set_column(_KEY.index("action"), "action", _changes(part["action"]))
        tensors, steps = numbering.of(part), part["step"].to_numpy()
        values = {name: part[name].to_numpy() for name in _NUMBERS}
        # An activation's norm grows with the batch and the width, so layers are compared by root mean square.
        is_forward = np.array([key["kind"] in FORWARD_KINDS for key in numbering.keys])[tensors]
        values["size"] = values["norm"] / np.where(is_forward, np.sqrt(np.maximum(values["numel"], 1)), 1)
        broken = (values["nan_count"] + values["inf_count"] > 0) | np.isinf(values["norm"])
        values["nonfinite"] = np.where(broken, 1.0, np.nan)
        main.add(tensors, steps, values)
        detail.add(tensors, steps, values)
        histograms.add(tensors, part)
        recorded.add(tensors, steps)
        not_finite.add(tensors[broken], steps[broken])
        if broken.any() and (first_broken is None or steps[broken][0] < first_broken[0]):
            first_broken = int(steps[broken][0]), int(tensors[broken][0])
        rows += part.num_rows
    found = [
        key | {"id": number, "steps": recorded.of(number), "nonfinite": not_finite.of(number)}
        for number, key in enumerate(numbering.keys)
    ]
    found = _without_evaluation(found)
    layers = {name: index for index, name in enumerate(_execution_order(found))}
    found = [each | {"name": tensor_name(each), "layer": layers[layer_name(each)]} for each in found]
    return {
        "rows": rows,
        "steps": int(recorded.last.max(initial=-1)) + 1,
        "layers": list(layers),
        "tensors": sorted(found, key=lambda each: each["layer"]),
        "first_nonfinite": first_broken and dict(zip(("step", "id"), first_broken)),
        "main": main.packed(budget * 6 // 10),
        "detail": detail.packed(budget // 4),
        "histograms": histograms.packed(budget * 3 // 20),
    }


def _changes(actions: pa.ChunkedArray) -> pa.ChunkedArray:
    """Empty for the actions that only read: a tensor gets one curve for those, and one for each change."""
    return pc.if_else(pc.is_in(actions, pa.array(READING)), "", actions)


class _Spans:
    """Each tensor's first and last step."""

    def __init__(self) -> None:
        self.first = self.last = np.empty(0, np.int64)

    def add(self, tensors: Integers, steps: Integers) -> None:
        more = max(tensors.max(initial=-1) + 1 - len(self.last), 0)
        self.first = np.pad(self.first, (0, more), constant_values=np.iinfo(np.int64).max)
        self.last = np.pad(self.last, (0, more), constant_values=-1)
        np.minimum.at(self.first, tensors, steps)
        np.maximum.at(self.last, tensors, steps)

    def of(self, tensor: int) -> tuple[int, int] | None:
        seen = tensor < len(self.last) and self.last[tensor] >= 0
        return (int(self.first[tensor]), int(self.last[tensor])) if seen else None


def _without_evaluation(tensors: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Evaluation shows where training has nothing to show for the tensor, or where it alone is not finite."""
    key = [name for name in _KEY if name != "phase"]
    trained = {tuple(each[name] for name in key): each for each in tensors if each["phase"] == "train"}
    twins = [trained.get(tuple(each[name] for name in key), each) for each in tensors]
    return [each for each, twin in zip(tensors, twins) if twin is each or (each["nonfinite"] and not twin["nonfinite"])]


def _execution_order(tensors: list[dict[str, Any]]) -> list[str]:
    """Forward rows give the order, and backward rows its reverse. Parameters only know the order of definition.

    `tensors` is in order of first firing. Those of one kind that began in the same step form a chain, and the
    layers of each chain go in beside the layers that a better chain has placed.
    """
    chains: dict[tuple[str, int, str], dict[str, None]] = {}
    for each in tensors:
        chains.setdefault((each["kind"], each["steps"][0], each["phase"]), {})[layer_name(each)] = None
    best_first = sorted(chains, key=lambda key: (key[0] in PARAMETER_KINDS, -len(chains[key]), key[0] != "output"))
    places: dict[str, tuple[int, ...]] = {}
    for number, key in enumerate(best_first):
        names = list(chains[key])[:: -1 if key[0].startswith("grad_") else 1]
        after: tuple[int, ...] = (-1,) if any(name in places for name in names) else (number,)
        for index, name in enumerate(names):
            if name in places:
                after = places[name]
            else:
                places[name] = (*after, number, index)
    return sorted(places, key=places.__getitem__)
