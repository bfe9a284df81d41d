"""The parts of the page that are text. Whatever comes from a run goes through `text`."""

import html
import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runner.analysis import summary
from runner.analysis.findings import Diagnosis, Finding
from runner.trace.stored import Run, Sweep

MOST_ITEMS = 30  # of findings, symptoms or notes
MOST_JOBS = 500
MOST_CHARACTERS = 50_000  # of the config
_SEVERITIES = ("error", "warning", "info")
_TONES = {"finished": "good", "running": "info", "interrupted": "warning", "not started": "info"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def text(value: object) -> str:
    return html.escape(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value)))


def settings(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def run_header(run: Run, trace: dict[str, Any]) -> str:
    status, probe = run.status, run.record.get("probe_step")
    steps = probe if isinstance(probe, int) else max(run.record["steps"], trace["steps"])
    facts = [_count(steps, "step"), _count(len(trace["layers"]), "layer"), _count(trace["rows"], "row")]
    if isinstance(ranks := run.record.get("ranks"), int) and ranks > 1:
        facts.append(_count(ranks, "rank"))
    facts += [str(run.record.get("device") or ""), _started(run.record)]
    notice = {
        "running": "This run is still going. Write the report again to see more of it.",
        "dead": "This run's process is gone. The report shows what it had stored.",
        "failed": run.record.get("error"),
    }.get(status)
    tiles = "".join(f"<div><b>{_number(value)}</b>{text(name)}</div>" for name, value in list(run.metrics.items())[:6])
    return _header(_title(run.record, run.name), status, facts, tiles) + (
        f'<p class="notice {_TONES.get(status, "error")}">{text(notice)}</p>' if notice else ""
    )


def sweep_header(sweep: Sweep) -> str:
    finished = sum(job.run is not None and job.run.status == "finished" for job in sweep.jobs)
    facts = [f"sweep: {finished} of {_count(len(sweep.jobs), 'job')} finished", _started(sweep.record)]
    return _header(_title(sweep.record, sweep.path.name), sweep.status, facts, "")


def run_findings(diagnosis: Diagnosis) -> str:
    return _findings([_finding(each) for each in diagnosis.findings], diagnosis.unchecked)


def sweep_findings(diagnoses: list[tuple[Run, Diagnosis]]) -> str:
    """One entry for each rule and target, with the numbers of the first job that shows it."""
    alike: dict[tuple[Any, ...], dict[str, Finding]] = {}
    runs = {run.name: run for run, _ in diagnoses}
    for run, diagnosis in diagnoses:
        for each in diagnosis.findings:
            alike.setdefault((each.severity, each.rule, each.target), {}).setdefault(run.name, each)
    entries = [
        _finding(next(iter(alike[key].values())), [runs[name] for name in alike[key]])
        for key in sorted(alike, key=lambda key: (_SEVERITIES.index(key[0]), -len(alike[key])))
    ]
    return _findings(entries, {rule: why for _, each in diagnoses for rule, why in each.unchecked.items()})


def jobs(sweep: Sweep) -> str:
    found = summary.of_sweep(sweep)
    spreads = [
        group["swept"]
        | {"seeds": group["seeds"]}
        | {
            name: _number(mean) + ("" if (std := group["std"][name]) is None else f" ± {std:.2g}")
            for name, mean in group["mean"].items()
        }
        for group in found["over_seeds"]
    ]
    rows = [
        {"job": job["job"], **job["swept"], "status": job["status"], **job["metrics"]}
        | ({"error": str(job["error"])[:300]} if job["error"] else {})
        for job in found["jobs"]
    ]
    over_seeds = f"<h3>Final metrics: mean ± standard deviation over seeds</h3>{_table(spreads)}" if spreads else ""
    unfolded = "" if spreads and all(job["status"] == "finished" for job in found["jobs"]) else " open"
    listing = f"<details{unfolded}><summary>{_count(len(rows), 'job')}</summary>{_table(rows)}</details>"
    return f'<div class="card">{over_seeds}{listing}</div>'


def plots(tables: str = "", runs_left_out: int = 0) -> str:
    """The places that the scripts fill."""
    more = f"For the other {_count(runs_left_out, 'job')}, run <code>report</code> on the job's folder."
    return f"""
<noscript><p class="notice warning">The plots need JavaScript.</p></noscript>
<section><h2>Loss and metrics</h2><div id="legend" class="legend"></div><div id="metrics" class="grid"></div>{tables}
</section>
<section id="comparison" hidden><div class="bar"><h2>Layers compared</h2><select id="moment" aria-label="When">
<option>at the end</option><option>at the start</option></select>
<span class="muted">{f"Without {_count(runs_left_out, 'job')}." if runs_left_out else ""}</span></div>
<div id="profiles" class="grid two"></div></section>
<section id="layers"><div class="bar"><h2>Layers over time</h2><select id="run" aria-label="Run" hidden></select>
<span class="muted">{more if runs_left_out else ""}</span>
<input id="filter" type="search" placeholder="Filter layers" aria-label="Filter layers"></div>
<div id="key" class="legend"></div><div id="heatmaps" class="grid two"></div><div id="interventions"></div></section>
<section id="selection"><div class="bar"><h2>One layer</h2><select id="layer" aria-label="Layer"></select>
<span class="muted">Or click a row of a heatmap.</span></div>
<div class="card"><div id="tabs"></div><div id="tensor"></div></div></section>"""


def run_record(run: Run) -> str:
    silences = [
        {"": title} | {name: entry.get(name) for name in ("hook", "target", "kind", "reason")}
        for title, field in (("never fired", "never_fired"), ("note", "notes"))
        for entry in run.record[field]
        if isinstance(entry, dict)
    ]
    blocks = {"Hooks that never fired, and notes": _table(silences)} if silences else {}
    for title, content in (("Config", run.config), ("Versions", run.record.get("versions"))):
        if content:
            blocks[title] = f"<pre>{text(json.dumps(content, indent=2, ensure_ascii=False)[:MOST_CHARACTERS])}</pre>"
    folded = "".join(f"<details><summary>{title}</summary>{block}</details>" for title, block in blocks.items())
    return f'<section><h2>The run</h2><div class="card">{folded}</div></section>'


def _title(record: dict[str, Any], name: str) -> str:
    """What the user typed, without where it was to be stored."""
    return " ".join(word for word in map(str, record["overrides"]) if not word.startswith("hydra."))[:300] or name


def _started(record: dict[str, Any]) -> str:
    return str(record.get("started", ""))[:16].replace("T", " ")


def _header(title: str, status: str, facts: list[str], tiles: str) -> str:
    badge = f'<span class="badge {_TONES.get(status, "error")}">{text(status)}</span>'
    return f"""<header><div><p class="brand">hookrunner report</p>
<h1 class="{"long" if len(title) > 60 else "short"}">{text(title)}</h1>
<p class="muted">{badge} {text(" · ".join(filter(None, facts)))}</p></div><div class="tiles">{tiles}</div></header>"""


def _findings(entries: list[str], unchecked: Mapping[str, str]) -> str:
    body = "".join(entries[:MOST_ITEMS]) or (
        f'<p class="notice {"info" if unchecked else "good"}">'
        f"No findings{' from the rules that had their data' if unchecked else ''}.</p>"
    )
    if len(entries) > MOST_ITEMS:
        body += f"<p>{len(entries) - MOST_ITEMS} more: run <code>diagnose</code>.</p>"
    if unchecked:
        reasons = _items(f"{rule}: {why}" for rule, why in unchecked.items())
        body += f"<details><summary>{_count(len(unchecked), 'rule')} could not be checked</summary>{reasons}</details>"
    return f'<section id="findings"><h2>Findings</h2>{body}</section>'


def _finding(finding: Finding, jobs: Sequence[Run] = ()) -> str:
    head = f'<span class="badge {text(finding.severity)}">{text(finding.severity)}</span><b>{text(finding.rule)}</b>'
    head += f'<button data-target="{text(finding.target)}" data-job="{text(jobs[0].name if jobs else "")}">'
    head += f"{text(_target(finding))}</button>"
    where = [f"from step {finding.step}"]
    if jobs:
        others = ", ".join(job.name for job in jobs[1:MOST_ITEMS])
        where.append(f"in job {jobs[0].name} ({settings(jobs[0].swept)})" + (f"; also in {others}" if others else ""))
        where += [f"and {len(jobs) - MOST_ITEMS} more"] if jobs[MOST_ITEMS:] else []
    body = f"<p>{text(finding.evidence)}</p>"
    if finding.symptoms:
        body += f'<div class="muted">{_items(map(_symptom, finding.symptoms))}</div>'
    body += f"<p><b>Fix.</b> {text(finding.advice)}</p>"
    if finding.overrides:
        body += f"<pre>{text(shlex.join(finding.overrides))}</pre>"
    head += f'<span class="muted">{text(" ".join(where))}</span>'
    return f'<article class="card finding {text(finding.severity)}"><div class="bar">{head}</div>{body}</article>'


def _symptom(finding: Finding) -> str:
    return f"Symptom: {finding.rule} at {_target(finding)}, from step {finding.step}. {finding.evidence}"


def _target(finding: Finding) -> str:
    return "the model" if finding.target == "." else finding.target


def _items(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{text(item)}</li>' for item in list(items)[:MOST_ITEMS])}</ul>"


def _table(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))[:MOST_ITEMS]
    head = "".join(f"<th>{text(name)}</th>" for name in names)
    body = "".join(
        f"<tr>{''.join(f'<td>{text(_number(row.get(name)))}</td>' for name in names)}</tr>" for row in rows[:MOST_JOBS]
    )
    more = f"<p>{len(rows) - MOST_JOBS} more: run <code>show</code>.</p>" if rows[MOST_JOBS:] else ""
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>{more}'


def _number(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
