"""No secret is in a run's files or in what is shown of it, and a rerun still gets the true value."""

import json
import os
import pty
import shutil
from pathlib import Path

import pytest
from support import LATEST, ROOT, assert_refused, finish, python, record, start, users

import runner
from runner.masking import masks

S, OTHER = "Zq81xFAKE", "Wp72yFAKE"
GATED = f"""
import os, torch

class Gated(torch.nn.Linear):
    def __init__(self, api_key):
        assert api_key[::-1] in ({S[::-1]!r}, {OTHER[::-1]!r}), "wrong key"
        super().__init__(6, 10)
        self.api_key, self.calls = api_key, 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 3 and os.path.exists("expired"):
            raise ValueError(f"the server refused {{self.api_key}}")
        return super().forward(x) * (float("nan") if os.path.exists("nan") else 1)
"""


@pytest.fixture(autouse=True)
def gated(monkeypatch):
    monkeypatch.setattr(masks, "_labels", {})
    words = [*users("Gated"), "trainer.epochs=1"]
    Path("my.py").write_text(GATED)
    return words


def assert_nowhere(*shown, folder="outputs"):
    paths = list(Path(folder).rglob("*"))
    texts = {str(path): path.read_bytes().decode("latin-1") for path in paths if path.is_file()}
    assert texts
    texts |= {"names": str(paths), "shown": str(shown)}
    assert [name for name, text in texts.items() if S in text or OTHER in text] == []


@pytest.mark.slow
def test_a_config_run_asks_for_its_secret_to_go_on(cli, gated, monkeypatch):
    Path("expired").touch()
    failed = cli(*gated, f"+model.api_key={S}")
    assert "the server refused ***secret:api_key***" in record()["error"]
    Path("expired").unlink()
    refused = cli("resume")
    assert_refused(refused, "HOOKRUNNER_SECRET_API_KEY")
    monkeypatch.setenv("HOOKRUNNER_SECRET_API_KEY", S)
    results = [cli("resume"), cli("ablate", "--target", "."), cli("trial", f"model.api_key={OTHER}", "--seeds", "2")]
    results += [cli(*gated, f"+model.api_key={S}", "--cfg"), cli("ls"), cli("show", "--json")]
    assert [each.status for each in results] == [0] * 6, results
    assert "failed" not in results[2].out
    typos = [cli(*gated, f"model.api_keey={OTHER}", f"model.api_key={OTHER}"), cli("show", "--token", S, "x")]
    assert [each.status for each in typos] == [2, 2]
    assert_nowhere(failed, refused, results, typos)


def test_a_secret_from_the_environment_is_taken_from_there_again(cli, gated, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", S)
    Path("nan").touch()
    first = cli(*gated, "+model.api_key=${oc.env:MY_TOKEN}", "+hydra.job.env_set.GREETING=${oc.env:MY_TOKEN}")
    again = cli("replay")
    assert "went non-finite" in again.out
    assert_nowhere(first, again)
    monkeypatch.delenv("MY_TOKEN")
    assert_refused(cli("replay"), "as MY_TOKEN")


@pytest.mark.slow
def test_a_terminal_is_asked_and_shows_nothing(cli, gated):
    cli(*gated, f"+model.api_key={S}")
    ours, theirs = pty.openpty()
    process = start("-m", "runner", "ablate", "--target", ".", stdin=theirs, start_new_session=True)
    prompt = ""
    while not prompt.endswith("hidden): "):
        prompt += (letter := process.stderr.read(1))
        assert letter, prompt
    os.write(ours, f"{S}\n".encode())
    assert finish(process).status == 0 and "api_key" in prompt
    os.write(theirs, b"end")
    assert S.encode() not in os.read(ours, 1000)


@pytest.mark.parametrize("launcher", ["basic", pytest.param("submitit_local", marks=pytest.mark.slow)])
def test_a_sweep_stores_none_and_resumes(cli, gated, launcher, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(f"hydra: {{job: {{env_set: {{DB_PASSWORD: {S}}}}}}}\n")
    words = [f"hydra/launcher={launcher}", "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    Path("expired").touch()
    first = cli("-m", *gated, "experiment=mine", f"+model.api_key={S},{OTHER}", *words)
    assert first.status == 1, first
    Path("expired").unlink()
    for name, value in masks.variables().items():
        monkeypatch.setenv(name, value)
    second = cli("resume")
    assert second.status == 0, second
    swept = set(runner.load_metrics(LATEST)["model.api_key"])
    assert len(swept) == 2
    assert_nowhere(first, second, swept, cli("ls"))


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_an_older_run_is_shown_masked_and_stays_as_it_is(cli, version):
    shutil.copytree(ROOT / "tests" / version, "old")
    for path in Path("old").rglob("*.json"):
        content = json.loads(path.read_text())
        if path.name in ("run.json", "sweep.json"):
            content["overrides"].append(f"+model.api_key={S}")
            content |= {"error": f"refused {S}", "script": {"path": "a.py", "args": ["--hf-token", OTHER]}}
            for job in content.get("jobs", []):
                job["swept"]["model.api_key"] = S
            path.write_text(json.dumps(content))
    before = {path: path.read_bytes() for path in Path("old").rglob("*") if path.is_file()}
    folders = [path.parent for path in before if path.name in ("run.json", "sweep.json")]
    Path("outputs").mkdir()
    shown = [cli("ls", "old", "--json"), cli("ls", "old"), runner.runs("old").to_csv()]
    for number, folder in enumerate(folders):
        shown += [cli("show", folder), cli("show", folder, "--json"), runner.load(folder).head(1).to_csv()]
        assert cli("report", folder, "-o", f"outputs/{number}.html").status == 0
    assert "***secret:hf_token***" in shown[0].out
    assert_nowhere(shown)
    assert before == {path: path.read_bytes() for path in before}


SCRIPT = f"""
import sys, torch
assert sys.argv[2][::-1] == {S[::-1]!r}
print("logged in with", sys.argv[2])
model = torch.nn.Linear(4, 3); opt = torch.optim.SGD(model.parameters(), 0.1); password = "{OTHER}"
for x in torch.randn(30, 8, 4):
    torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward(); opt.step(); api_key = "{OTHER}"
"""


@pytest.mark.slow
def test_a_script_gets_its_secrets_and_the_run_does_not(cli, monkeypatch):
    Path("train.py").write_text(SCRIPT)
    Path("outputs/tmp").mkdir(parents=True)
    watched = python(
        "-m", "runner", "watch", "train.py", "--hf-token", S, env={"TMPDIR": os.path.abspath("outputs/tmp")}
    )
    assert watched.status == 0 and S in watched.out
    assert 'opt.step(); api_key = "***secret:' in watched.err
    words = ["trial", "optimizer.lr=0.01", "--seeds", "2", "--yes", "--json"]
    assert_refused(cli(*words), "HOOKRUNNER_SECRET_HF_TOKEN")
    monkeypatch.setenv("HOOKRUNNER_SECRET_HF_TOKEN", S)
    tried = cli(*words)
    assert all(pair["changed"] and pair["baseline"] for pair in tried.json()["pairs"])
    assert cli("report").status == 0
    assert_nowhere(watched.err, tried, cli("diagnose"))
