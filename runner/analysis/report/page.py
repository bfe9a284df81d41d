"""Put the page together and write it."""

import base64
import hashlib
import importlib.resources
import itertools
import json
from pathlib import Path
from typing import Any

from runner.analysis import findings
from runner.analysis.report import curves, layers, packing, sections
from runner.trace import files
from runner.trace.stored import Run, Sweep

NAME = "report.html"
BUDGET = 4_000_000  # characters for the traces. Plotly takes 4.7 million, and the metrics up to half a million.
MOST_RUNS = 12  # of a sweep, that get heatmaps
SCRIPTS = ("common.js", "metrics.js", "cells.js", "heatmap.js", "panels.js", "layer.js", "profiles.js", "main.js")


def write(found: Run | Sweep) -> Path:
    page = _run_page(found) if isinstance(found, Run) else _sweep_page(found)
    path = found.path / NAME
    with files.replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="backslashreplace", newline="")
    return path


def _run_page(run: Run) -> str:
    trace = layers.summarise(run, BUDGET)
    data = {"metrics": curves.summarise([[run]]), "groups": None, "runs": [trace | {"name": run.name}]}
    top = sections.run_header(run, trace) + sections.run_findings(findings.examine(run))
    return _page(run.name, top + sections.plots(), sections.run_record(run), data)


def _sweep_page(sweep: Sweep) -> str:
    by_setting: dict[str, list[Run]] = {}
    for run in (job.run for job in sweep.jobs if job.run):
        setting = sections.settings({key: value for key, value in run.swept.items() if key != "seed"})
        by_setting.setdefault(setting or "all seeds", []).append(run)
    groups = list(by_setting.values())
    runs = [run for same_turn in itertools.zip_longest(*groups) for run in same_turn if run]  # every setting first
    drawn = runs[:MOST_RUNS]
    data = {
        "metrics": curves.summarise(groups),
        "groups": list(by_setting),
        "runs": [
            layers.summarise(run, BUDGET // len(drawn))
            | {"name": run.name, "group": number, "label": f"job {run.name}: {sections.settings(run.swept)}"}
            for number, group in enumerate(groups)
            for run in group
            if run in drawn
        ],
    }
    diagnoses = [(job.run, findings.examine(job.run)) for job in sweep.jobs if job.run]
    top = sections.sweep_header(sweep) + sections.sweep_findings(diagnoses)
    return _page(sweep.path.name, top + sections.plots(sections.jobs(sweep), len(runs) - len(drawn)), "", data)


def _page(title: str, top: str, bottom: str, data: dict[str, Any]) -> str:
    """The data is base64, so no name in it can end its element. Only our own two scripts may run."""
    plotly = importlib.resources.files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")
    scripts = [plotly, "\n".join(map(_asset, SCRIPTS))]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts)
    policy = (
        f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{sections.text(title)} · hookrunner report</title>
<link rel="icon" href="data:,">
<style>{_asset("style.css")}</style>
</head>
<body>
<main>{top}{bottom}</main>
<div id="tip" hidden></div>
<script id="data" type="text/plain">{packing.compress(json.dumps(data, separators=(",", ":")).encode())}</script>
<script>{scripts[0]}</script>
<script>{scripts[1]}</script>
</body>
</html>
"""


def _asset(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
