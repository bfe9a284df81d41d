"""The session: what it accepts, what it leaves behind, and what it says."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import record
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from watching import CALL_KINDS, Net, assert_untouched, leaf, linear, save, watched

import runner


def small():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))


def test_the_documented_loop():
    torch.manual_seed(0)
    model, norms, losses = small(), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        warnings.catch_warnings(action="error"),
        runner.attach(model, "backward_norms", "outputs/mine", optimizer=optimizer) as session,
    ):
        for session.epoch in range(3):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 2)).square().mean()
            loss.backward()
            norms.append(model[2].weight.grad.norm().item())
            losses.append(loss.item())
            optimizer.step()
            session.step({"loss": loss})
        with torch.no_grad():
            model(torch.ones(2))
    trace = pd.read_parquet("outputs/latest/trace.parquet")
    assert list(trace.query("target == '2' and slot == 'weight'").norm) == pytest.approx(norms)
    assert list(trace.seq) == list(range(len(trace)))
    assert not trace.loc[:, "step":"numel"].isna().any().any()
    metrics = runner.load_metrics("outputs/mine")
    assert (list(metrics.loss), list(metrics.epoch)) == (losses, [0, 1, 2])
    assert (record()["status"], record()["never_fired"]) == ("finished", [])


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "interrupted")])
def test_an_error_in_mid_forward_leaves_nothing_behind_and_keeps_its_rows(error, status):
    def forward(self, x):
        self.fc(x).relu()
        raise error("stop")

    model = Net(forward, fc=linear([3]))
    optimizer, attributes = torch.optim.SGD(model.parameters(), 1), [set(vars(m)) for m in model.modules()]
    specs = [save("fc", ["output", "update"]), save(".", "output", op="relu")]
    with pytest.raises(error, match="stop"), runner.attach(model, specs, "run", optimizer=optimizer):
        model(leaf(2))
    assert_untouched(model)
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert not _global_optimizer_pre_hooks and not _global_optimizer_post_hooks
    assert list(runner.load("run").norm) == [6, 6]
    assert record("run")["status"] == status


def test_a_graph_that_outlives_the_session_is_inert():
    model, x = linear([3]), leaf(1)
    with watched(model, {"target": ".", "kind": "grad_output", "action": "zero"}):
        out = model(x)
    out.backward()
    assert x.grad.item() == 3


def test_a_logged_graph_that_outlives_the_session_calls_nothing():
    model, calls = nn.Sequential(linear([3])), []
    with watched(model, {"target": "0", "kind": "grad_output", "stats": [lambda g: calls.append(g) or 0]}):
        out = model(leaf(1))
        out.backward(retain_graph=True)
    out.backward()
    assert len(calls) == 1


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"runner" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_of_a_watched_model_is_a_plain_model(duplicate):
    model = small()
    with watched(model, {"target": "**", "kind": "output", "action": "zero"}) as seen:
        twin = duplicate(model)
        assert twin(torch.ones(2)).item() != 0
    assert_untouched(twin)
    assert seen.trace.empty


def test_the_users_own_hooks_stay_and_are_copied():
    model = nn.Identity()
    model.register_forward_hook(lambda module, args, output: output + 1)
    with watched(model, save(".", "output")) as seen:
        assert model(torch.ones(1)).item() == copy.deepcopy(model)(torch.ones(1)).item() == 2
    assert seen.values() == [[2]]
    assert len(model._forward_hooks) == 1


def test_two_sessions_on_one_model_take_two_folders():
    model = linear([3])
    with watched(model, save(".", "grad_input")) as outer, watched(model, save(".", "grad_output")) as inner:
        model(leaf(1)).backward()
    assert (outer.path.name, inner.path.name) == ("run", "run-1")
    assert (outer.values(), inner.values()) == ([[3]], [[1]])
    assert_untouched(model)


@pytest.mark.parametrize(("steps", "message"), [(1, "ended in the middle of step 0"), (30, "still at step 0")])
def test_a_forgotten_step_gets_one_warning_and_loses_no_row(steps, message):
    model = linear([1])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.warns(UserWarning, match=message) as caught,
        runner.attach(model, "param_grads", "run", optimizer=optimizer),
    ):
        for _ in range(steps):
            model(torch.ones(1)).backward()
            optimizer.step()
    assert len(caught) == 1 and "session.step()" in str(caught[0].message)
    assert len(runner.load("run")) == steps


def test_a_spec_that_never_fires_gets_a_warning_with_its_reason():
    model = small()
    specs = {"late": {"target": "0", "kind": "output", "start": 9}, "first": {"target": "0", "kind": "grad_input"}}
    specs["third"] = {"target": "1", "kind": "output", "call": 2}
    with pytest.warns(UserWarning) as caught, runner.attach(model, specs, "run") as session:
        model(torch.ones(2)).backward()
        session.step()
    reasons = [entry["reason"] for entry in record("run")["never_fired"]]
    assert reasons == [
        "it was never due: no step met its schedule",
        "its input needs no gradient",
        "it was never called with call 2",
    ]
    assert len(caught) == 3


def test_presets_files_and_specs_combine():
    Path("my hooks=é.yml").write_text("- {target: '0', kind: input}\n")
    model = small()
    with watched(model, "param_grads", "my hooks=é.yml", {"param_grads": {"target": ".", "kind": "output"}}) as seen:
        model(torch.ones(2)).backward()
    assert set(seen.trace.kind) == {"param_grad", "input", "output"}
    assert seen.trace.hook.nunique() == 3


def test_the_save_budget_stops_saving_and_not_training():
    model = nn.Identity()
    with (
        pytest.warns(UserWarning, match="Saving stops at step 2"),
        watched(model, save(".", "output"), save_budget_gb=1e-5, step=False) as seen,
    ):
        for _ in range(4):
            model(torch.ones(1000))
            seen.session.step()
    assert list(seen.trace.saved.notna()) == [True, True, False, False]
    assert list(seen.trace["mean"]) == [1] * 4
    assert "budget" in seen.reasons()


def test_hooks_are_lifted_while_nothing_is_due_and_come_back_in_their_place():
    model, hooked = nn.Sequential(nn.Identity()), []
    with watched(model, save("0", "output", every=5), step=False) as seen:
        for step in range(9):
            hooked.append(bool(model[0]._forward_pre_hooks))
            if step == 3:
                mine = model[0].register_forward_hook(lambda module, args, output: output + 1)
            model(torch.ones(1))
            seen.session.step()
    mine.remove()
    assert hooked == [step % 5 < 2 for step in range(9)]
    assert seen.values() == [[1], [1]]
    assert_untouched(model)


def test_misuse_is_explained():
    session = runner.attach(small(), {"target": "**", "kind": CALL_KINDS, "optional": True}, "run")
    with pytest.raises(runner.RunnerError, match="inside `with"):
        session.step()
    assert not Path("run").exists()
    with session:
        with pytest.raises(runner.RunnerError, match="by name"):
            session.step(torch.ones(()))
        with pytest.raises(runner.RunnerError, match="'loss' is not one real number"):
            session.step({"loss": torch.ones(2)})
    with pytest.raises(runner.RunnerError, match="attach again"), session:
        pass
    with pytest.raises(runner.RunnerError, match=r"must be an nn\.Module"):
        runner.attach(print, "full", "run")
    with pytest.raises(runner.RunnerError, match="Did you mean 'activations'"):
        runner.attach(small(), "activation", "run")
