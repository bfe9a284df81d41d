"""The summary of a run or a sweep, in the terminal."""

import argparse
from pathlib import Path
from typing import Any

from runner.analysis import summary
from runner.cli import diagnose, terminal
from runner.trace import stored

MOST_LAYERS = 80
MOST_TABLES = 2  # activations and gradients, where there are both; `--json` has all
_STATUS_STYLES = {"finished": "green", "running": "cyan", "interrupted": "yellow"}
_TITLES = {
    "grad_output": "Gradient",
    "grad_input": "Gradient",
    "param_grad": "Gradient",
    "input": "Activation",
    "output": "Activation",
}


def main(args: argparse.Namespace) -> int:
    found = stored.open_folder(args.run)
    if args.json:
        terminal.as_json(summary.of_run(found) if isinstance(found, stored.Run) else summary.of_sweep(found))
    else:
        show(found)
    return 0


def show(found: stored.Run | stored.Sweep) -> None:
    if isinstance(found, stored.Sweep):
        _sweep(summary.of_sweep(found))
        return
    run = summary.of_run(found)
    _layers(run["layers"])
    _firings(run["firings"])
    _silences("Never fired", run["never_fired"])
    _silences("Notes", run["notes"])
    diagnose.closing_findings(found)
    terminal.say()
    if run["metrics"]:
        terminal.say(terminal.pairs(run["metrics"]))
    size = f"{run['steps']:,} step{'s' * (run['steps'] != 1)}, {run['rows']:,} rows"
    _ending("Run", run, size, bool(found.config), found.record.get("ranks"))


def _layers(layers: list[dict[str, Any]]) -> None:
    """A table for each family of kinds. Evaluation shows only where there is no training to show."""
    phases = {layer["phase"] for layer in layers}
    by_title: dict[str, list[dict[str, Any]]] = {}
    for layer in layers:
        if layer["phase"] == "train" or "train" not in phases:
            by_title.setdefault(_TITLES.get(layer["kind"], str(layer["kind"]).capitalize()), []).append(layer)
    for title, group in sorted(by_title.items())[:MOST_TABLES]:
        order = {target: index for index, target in enumerate(dict.fromkeys(layer["target"] for layer in group))}
        rows = [
            {"layer": _place(layer), "module": layer["module"], "tensor": _tensor(layer) + _after(layer["action"])}
            | {name: layer[name] for name in ("first", "mean", "last")}
            for layer in sorted(group, key=lambda layer: order[layer["target"]])
        ]
        if len(rows) > MOST_LAYERS:
            gap = {"layer": f"... {len(rows) - MOST_LAYERS} more: see show --json"}
            rows = [*rows[: MOST_LAYERS // 2], gap, *rows[-MOST_LAYERS // 2 :]]
        terminal.table(f"{title} norms", rows)


def _firings(firings: list[dict[str, Any]]) -> None:
    has_values = any(row["values"] is not None for row in firings)
    rows = [
        {
            "seq": row["seq"],
            "layer": _place(row),
            "tensor": _tensor(row),
            "action": row["action"] + ("" if row["amount"] is None else f" {row['amount']:g}"),
            "shape": row["shape"] or "scalar",
            "norm": row["norm"],
        }
        | ({"values": _numbers(row["values"])} if has_values else {"std": row["std"]})
        for row in firings
    ]
    cut = f" (the first {len(rows)})" if len(rows) == summary.MOST_FIRINGS else ""
    terminal.table(f"Firings of the backward pass, in order{cut}", rows)


def _place(row: dict[str, Any]) -> str:
    return str(row["target"]) + f" op {row['op']}" * bool(row["op"]) + f" (call {row['call']})" * bool(row["call"])


def _after(action: str) -> str:
    return "" if action in ("log", "save") else f", after {action}"


def _tensor(row: dict[str, Any]) -> str:
    return f"{row['kind']} {row['slot']}".strip()


def _numbers(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_numbers, value))}]"
    return terminal.cell(value + 0 if isinstance(value, float) else value)  # -0.0 + 0 is 0


def _silences(title: str, entries: list[dict[str, Any]]) -> None:
    targets: dict[tuple[str, ...], list[str]] = {}
    for entry in entries:
        key = tuple(str(entry.get(name)) for name in ("hook", "kind", "reason"))
        targets.setdefault(key, []).append(str(entry.get("target")))
    if targets:
        terminal.say()
        terminal.say(title, "bold yellow")
    for (hook, kind, reason), names in targets.items():
        terminal.say(f"  {hook}: {kind} of {terminal.some(names)}: {reason}")


def _sweep(sweep: dict[str, Any]) -> None:
    jobs = sweep["jobs"]
    terminal.table("Jobs", [{"job": j["job"], **j["swept"], "status": j["status"], **j["metrics"]} for j in jobs])
    spreads = [
        group["swept"]
        | {"seeds": group["seeds"]}
        | {
            name: f"{mean:.4g}" + ("" if (std := group["std"][name]) is None else f" ± {std:.2g}")
            for name, mean in group["mean"].items()
        }
        for group in sweep["over_seeds"]
    ]
    terminal.table("Mean ± standard deviation over seeds", spreads)
    terminal.say()
    for job in jobs:
        if job["error"] and job["status"] != "finished":
            terminal.say(f"Job {job['job']} {job['status']}: {job['error']}", "red")
    _ending("Sweep", sweep, f"{sum(job['status'] == 'finished' for job in jobs)} of {len(jobs)} jobs finished", True)


def _ending(what: str, found: dict[str, Any], size: str, can_resume: bool, ranks: object = 1) -> None:
    status, path = found["status"], terminal.short(Path(found["path"]))
    explained = "dead (its process is gone)" if status == "dead" else status
    if found.get("error") and status == "failed":
        terminal.say(str(found["error"]), "red")
    terminal.say(f"{what} {explained}: {size}, in {path}", _STATUS_STYLES.get(status, "red"))
    if can_resume and status in ("dead", "interrupted"):
        program = f"torchrun --nproc-per-node {ranks}" if isinstance(ranks, int) and ranks > 1 else "python"
        terminal.say(f"To continue it: {terminal.command('resume', path, program=program)}")
