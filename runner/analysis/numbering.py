"""Number the tensors of a trace, so that work on millions of rows is done on integers; and name them for people."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

READING = ("log", "save")  # every other action changes its tensor
PARAMETER_KINDS = ("param", "param_grad", "update")


class Numbering:
    """Gives each distinct combination of `columns` a number, in order of first appearance, across many parts."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = list(columns)
        self.keys: list[dict[str, Any]] = []  # by number
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._examples: pa.Table | None = None
        self._latest: NDArray[np.int64] = np.empty(0, np.int64)

    def of(self, part: pa.Table) -> NDArray[np.int64]:
        """The number of each row."""
        codes = np.zeros(part.num_rows, np.int64)
        for name in self.columns:
            coded = part[name].combine_chunks().dictionary_encode(null_encoding="encode")
            if len(coded.dictionary) > 1:  # renumbered each time, so that the product cannot overflow
                mixed = codes * len(coded.dictionary) + coded.indices.to_numpy()
                codes = pa.array(mixed).dictionary_encode().indices.to_numpy().astype(np.int64)
        # Codes count up as they first appear, so each rise of their running maximum is a first row.
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
        examples = part.select(self.columns).take(firsts)
        if self._examples is None or not examples.equals(self._examples):  # most parts repeat the one before
            keys = zip(*(column.to_pylist() for column in examples.columns))
            self._examples, self._latest = examples, np.array([self._number(key) for key in keys], np.int64)
        return self._latest[codes]

    def _number(self, key: tuple[Any, ...]) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.keys)
            self.keys.append(dict(zip(self.columns, key)))
        return self._numbers[key]


def layer_name(key: dict[str, Any]) -> str:
    """`fc1`, `block op relu`, or `relu call 1`."""
    name = key["target"] if key["target"] != "." else "" if key["op"] else "(model)"
    words = [name, key["op"] and f"op {key['op']}", key["call"] and f"call {key['call']}"]
    return " ".join(filter(None, words))


def tensor_name(key: dict[str, Any]) -> str:
    """The layer with the slot: `fc1.weight`, or `lstm[1.0]`."""
    if not key["slot"]:
        return layer_name(key)
    if key["kind"] in PARAMETER_KINDS:
        return f"{'' if key['target'] == '.' else layer_name(key) + '.'}{key['slot']}"
    return f"{layer_name(key)}[{key['slot']}]"
