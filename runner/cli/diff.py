"""`diff A B`: where two runs part, in the terminal."""

import argparse
import json
from pathlib import Path
from typing import Any

from runner.analysis import diff
from runner.analysis.numbering import READING, tensor_name
from runner.cli import terminal
from runner.trace import stored

DIFFERENT = 3  # the exit status


def main(args: argparse.Namespace) -> int:
    found = diff.compare(stored.open_run(args.a), stored.open_run(args.b))
    if args.json:
        terminal.as_json(found)
    else:
        _runs(found)
        _config(found["config"])
        _values(found["first"])
        _growth(found["growth"])
        terminal.say()
        _verdict(found)
    return DIFFERENT if found["different"] else 0


def _runs(found: dict[str, Any]) -> None:
    for side in diff.SIDES:
        run = found[side]
        terminal.say(f"{side.upper()}: {terminal.short(Path(run['path']))} ({run['status']}, {run['steps']:,} steps)")
    for side in diff.SIDES:
        by_kind: dict[str, list[str]] = {}
        for tensor in found[side]["only"]:
            by_kind.setdefault(_phased(tensor, tensor["kind"]), []).append(tensor_name(tensor))
        for kind, places in by_kind.items():
            terminal.say(f"Only {side.upper()} recorded {kind} of {terminal.some(places)}.")


def _config(differences: list[dict[str, Any]] | None) -> None:
    if not differences:
        terminal.say(
            "The configs are equal." if differences == [] else "A run made by attach has no config to compare."
        )
        return
    rows = [
        {"key": row["key"]} | {side.upper(): _setting(row[side]) if side in row else "(not set)" for side in diff.SIDES}
        for row in differences
    ]
    terminal.table("Config differences", rows)


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _values(first: dict[str, Any] | None) -> None:
    if first:
        rows = [{"": name, **_apart(first["a"][name], first["b"][name])} for name in first["differs_in"]]
        terminal.table(f"First difference: {_tensor(first)}", rows)


def _apart(a: Any, b: Any) -> dict[str, str]:
    """With as many digits as it takes to tell them apart."""
    if not (isinstance(a, float) and isinstance(b, float)):
        return {"A": str(a), "B": str(b)}
    digits = next((digits for digits in range(6, 17) if f"{a:.{digits}g}" != f"{b:.{digits}g}"), 17)
    return {"A": f"{a:.{digits}g}", "B": f"{b:.{digits}g}"}


def _growth(growth: list[dict[str, Any]]) -> None:
    rows = []
    for point in growth:
        row = {"step": point["step"]}
        if "gap" in point:
            row["tensors that differ"] = f"{point['differing']} of {point['compared']}"
            row["largest relative gap"] = point["gap"]
        if "metric" in point:
            row |= {f"{point['metric']} {side.upper()}": point[side] for side in diff.SIDES}
            row["B - A"] = point["b"] - point["a"]
        rows.append(row)
    terminal.table("How the gap grows", rows)


def _verdict(found: dict[str, Any]) -> None:
    first, metric, compared = found["first"], found["first_metric"], found["compared"]
    if first:
        terminal.say(f"The first tensor to differ is {_tensor(first)}, at step {first['step']}.", "bold red")
        for side in diff.SIDES:
            if first[side] is None:
                terminal.say(f"{side.upper()} did not record it.")
            elif first[side]["action"] not in READING:
                action = f"{first[side]['action']} {terminal.cell(first[side]['amount'])}".strip()
                terminal.say(f"In {side.upper()}, the hook '{first[side]['hook']}' changes it: {action}.")
    if metric:
        name, values = _phased(metric, metric["name"]), _apart(metric["a"], metric["b"])
        terminal.say(
            f"The first metric to differ is {name}, at step {metric['step']}: {values['A']} in A, {values['B']} in B.",
            "" if first and first["step"] <= metric["step"] else "bold red",
        )
    if not first and not metric and any(compared.values()):
        what = {"tensors": "the statistics of {:,} tensors", "metrics": "{:,} metric values"}
        counts = " and ".join(what[name].format(count) for name, count in compared.items() if count)
        terminal.say(f"No difference in {counts} that both runs recorded.", "" if found["different"] else "green")
    for size in ("steps", "ranks"):
        if found["a"][size] != found["b"][size]:
            sizes = f"A has {found['a'][size]:,} and B has {found['b'][size]:,}"
            terminal.say(f"The runs differ in their number of {size}: {sizes}.", "yellow")
    if not compared["tensors"]:
        terminal.say("The runs recorded no tensor in common. To compare tensors, run both with hooks=full.", "yellow")


def _tensor(first: dict[str, Any]) -> str:
    details = ", ".join(f"{name} {first[name]}" for name in ("micro", "rank") if first[name])
    return _phased(first, f"{first['kind']} of {tensor_name(first)}") + (f" ({details})" if details else "")


def _phased(row: dict[str, Any], name: str) -> str:
    return name if row["phase"] == "train" else f"{row['phase']} {name}"
