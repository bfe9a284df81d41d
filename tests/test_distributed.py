"""Two real gloo processes on loopback, against one process."""

import json
import socket
from pathlib import Path

import on_ranks
import pandas as pd
import pytest
import torch
from support import ROOT, TINY, assert_refused, assert_same_run, python, record, users

import runner

# One test module's fixture is built once only if its tests share a worker.
pytestmark = pytest.mark.xdist_group("ranks")
STRATEGIES = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
# 57 = 7 x 8 + 1 and 17 = 2 x 8 + 1, so in the last batch of each split one rank has no sample.
UNEVEN = [
    *TINY,
    "dataset.samples=57",
    "dataset.test_samples=17",
    "trainer.epochs=2",
    "trainer.accumulate=3",
    "optimizer=sgd",
]
UNEVEN += ["trainer.clip_norm=0.5", "hooks=full"]
LABELS = "+hooks.labels={kind:label,action:save,phase:eval}"

SAMPLES = "+hooks.samples={target:'**',has_params:true,kind:[output,param_grad],per:sample}"


def torchrun(*words, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        *address,
        *words,
        env={"GLOO_SOCKET_IFNAME": "lo"},
        **options,
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = torchrun(ROOT / "tests/on_ranks.py", *UNEVEN, LABELS, SAMPLES, cwd=folder)
    assert result.status == 0, result.err
    return folder


def assert_same_parameter_rows(found, expected):
    columns = [
        "step",
        "rank",
        "target",
        "module",
        "kind",
        "slot",
        "shape",
        "numel",
        "norm",
        "mean",
        "std",
        "min",
        "max",
        "ratio",
    ]
    found, expected = (runner.load(run, kind=["param", "param_grad", "update"])[columns] for run in (found, expected))
    assert len(expected)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5, atol=1e-7)


def alone(specs):
    model, x = on_ranks.build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with runner.attach(model, specs, "alone", optimizer=optimizer) as session:
        on_ranks.train(model, x, optimizer, session.step)
    return model, session.path


@STRATEGIES
@pytest.mark.parametrize(("name", "specs"), [("read", on_ranks.SPECS), ("changed", on_ranks.CHANGES)])
def test_attach_on_a_wrapped_model(runs, strategy, name, specs):
    (model, path), run = alone(specs), runs / f"{strategy}-{name}"
    assert_same_parameter_rows(run, path)
    assert list(runner.load_metrics(run).loss) == pytest.approx(list(runner.load_metrics(path).loss), rel=1e-5)
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(f"{run}-{rank}.pt"), list(model.parameters()))


@pytest.mark.parametrize("name", on_ranks.GATHERED)
def test_fsdp2_may_keep_its_weights_gathered_while_it_accumulates(runs, name):
    (model, x), expected = on_ranks.build(), {"param": [], "param_grad": []}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def note_norms(*_):
        expected["param"] += [each.norm().item() for each in model.parameters()]
        expected["param_grad"] += [each.grad.norm().item() for each in model.parameters()]

    optimizer.register_step_pre_hook(note_norms)
    on_ranks.accumulate(model, x, optimizer, lambda: None)
    expected["update"] = [0.1 * each for each in expected["param_grad"]]
    for kind, norms in expected.items():
        assert list(runner.load(runs / f"gathered-{name}", kind=kind).norm) == pytest.approx(norms, rel=1e-4), kind


@STRATEGIES
def test_activation_rows_carry_their_rank(runs, strategy):
    model, x = on_ranks.build()
    rows = (
        runner.load(runs / f"{strategy}-read", target="0", stop=1)
        .query("phase == 'train'")
        .set_index(["kind", "rank"])
        .norm.sort_index()
    )
    for rank, half in enumerate(x.chunk(2)):
        hidden = model[0](half)
        (gradient,) = torch.autograd.grad(model[1:](hidden).square().mean(), hidden)
        assert [rows["output", rank].item(), rows["grad_output", rank].item()] == pytest.approx(
            [hidden.norm().item(), gradient.norm().item()]
        )


@pytest.mark.parametrize("own_parameters", [True, False])
def test_fsdp1_has_true_activations_and_a_note_in_place_of_slices(runs, own_parameters):
    (model, x), run = on_ranks.build(), runs / f"fsdp1-{own_parameters}"
    assert runner.load(run, kind=["param", "param_grad", "update"]).empty
    assert {note["kind"] for note in record(run)["notes"] if "FSDP1" in note["reason"]} == {
        "param",
        "param_grad",
        "update",
    }
    rows = runner.load(run, kind="output", target="0", stop=1).query("phase == 'train'").sort_values("rank")
    assert list(rows.norm) == pytest.approx([model[0](half).norm().item() for half in x.chunk(2)])


@STRATEGIES
def test_wrapping_after_attaching(runs, strategy):
    model, x = on_ranks.build()
    model(x).square().mean().backward()
    assert list(runner.load(runs / f"{strategy}-after").norm) == pytest.approx(
        [p.grad.norm().item() for p in model.parameters()], rel=1e-5
    )


@STRATEGIES
def test_the_built_in_loop_equals_one_process(runs, strategy):
    single, run = runner.run([*UNEVEN, LABELS, SAMPLES]), runs / f"{strategy}-watched"
    assert_same_parameter_rows(run, single.path)
    pd.testing.assert_frame_equal(
        *(runner.load_metrics(each).drop(columns="run") for each in (run, single.path)), rtol=1e-5
    )
    keys = ["step", "split", "sample", "target", "kind", "slot"]
    pd.testing.assert_series_equal(
        *(runner.load(each, per="sample").set_index(keys).norm.sort_index() for each in (run, single.path)), rtol=1e-4
    )
    labels = [
        runner.load_tensor(each, runner.load(each, kind="label").query("epoch == 0")) for each in (run, single.path)
    ]
    assert sorted(labels[0].tolist()) == sorted(labels[1].tolist())
    watched, bare = (
        torch.load(next((runs / f"{strategy}-{n}/checkpoints").iterdir()))["model"] for n in ("watched", "bare")
    )
    torch.testing.assert_close(watched, bare, rtol=0, atol=0)


def test_ddp_takes_a_reentrant_checkpoint_beside_an_unused_layer(runs):
    assert_same_parameter_rows(runs / "recomputed", runner.run(on_ranks.RECOMPUTED).path)


@STRATEGIES
def test_ranks_agree_on_the_best_weights(runs, strategy):
    single, run = runner.run([*UNEVEN, *on_ranks.VALIDATED]), runs / f"{strategy}-best"
    assert record(run)["metrics"] == pytest.approx(single.metrics, rel=1e-4)
    torch.testing.assert_close(torch.load(run / "checkpoints/best.pt")["model"], single.model.state_dict())


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_the_run_resumes(cli):
    options = users("Net", "trainer.epochs=1", "trainer.checkpoint_every=2", "+model.fail_at=6", "+model.how=die")
    for run in ("ddp", "fsdp"):
        assert torchrun("-m", "runner", *options, f"trainer.strategy={run}", f"hydra.run.dir={run}").status != 0
        assert record(run)["status"] in ("failed", "interrupted")
        assert set(pd.read_parquet(f"{run}/trace.parquet").query("step == 3")["rank"]) == {0, 1}
        assert_refused(cli("resume", run), "torchrun")
        Path(run, "run.json").write_text(json.dumps(record(run) | {"status": "interrupted"}))  # whichever it was
        assert f"To continue it: torchrun --nproc-per-node 2 -m runner resume {run}" in cli("show", run).out
    Path("mended").touch()
    Path("both.py").write_text(
        "import sys, torch.distributed as dist\nfrom runner.cli.main import main\ndist.init_process_group('gloo')\n"
        "for run in ('ddp', 'fsdp'):\n"
        "    assert main(['resume', run]) == 0\n"
        "    assert main([*sys.argv[1:], f'trainer.strategy={run}', f'hydra.run.dir={run}-whole']) == 0\n"
        "dist.destroy_process_group()"
    )
    result = torchrun("both.py", *options)
    assert result.status == 0, result.err
    assert result.out.count("Run finished") == 4  # once for each run, not for each rank
    assert_same_run("ddp", "ddp-whole")
    assert_same_run("fsdp", "fsdp-whole")


@pytest.mark.slow
@STRATEGIES
def test_frozen_statistics_stay_on_every_rank(strategy):
    options = users("Net", "optimizer.freeze=[body]", "trainer.epochs=2", f"trainer.strategy={strategy}")
    result = torchrun("-m", "runner", *options, "hooks=none", "hydra.run.dir=run")
    assert result.status == 0, result
    ranks = torch.load(max(Path("run/checkpoints").iterdir()), weights_only=False)["ranks"]
    assert [each["buffers"]["body.1.running_var"].tolist() for each in ranks] == [[1.0] * 8] * 2
