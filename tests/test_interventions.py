"""`add`, `replace`, `args`, `when` and `limit`."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import LATEST, TINY, assert_refused, record
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import Net, save, watched

import runner


def change(action, value, **fields):
    return {"target": ".", "kind": "output", "action": action, "value": value, **fields}


def test_a_vector_from_a_file_steers_the_last_position():
    model, x, vector = nn.Linear(3, 3), torch.randn(2, 4, 3), torch.randn(3)
    save_file({"any name": vector}, "v.safetensors")
    np.save("v.npy", vector.double().numpy())
    torch.save(vector, "v.pt")
    wanted = model(x).detach()
    wanted[:, -1] += 4 * vector
    for name in ("v.safetensors", "v.npy", "v.pt"):
        with watched(model, change("add", name, factor=4, positions=[-1])):
            assert torch.equal(model(x), wanted)


def test_a_vector_goes_along_the_channels_of_an_image():
    model, x = nn.Conv2d(1, 3, 1), torch.randn(2, 1, 3, 3)
    torch.save(torch.tensor([1.0, 2, 3]), "v.pt")
    wanted = model(x) + torch.tensor([1.0, 0, 3]).view(3, 1, 1)
    with watched(model, change("add", "v.pt", units=[0, 2])):
        assert torch.equal(model(x), wanted)


def test_a_number_or_the_mean_replaces_and_stops_the_gradient():
    model, x = nn.Linear(3, 3), torch.randn(2, 4, 3)
    plain = model(x).detach()
    for value, wanted in {"mean": plain[..., 1].mean(), "-1e-1": -0.1, 0: 0}.items():
        model.zero_grad()
        with watched(model, change("replace", value, units=[1])):
            (output := model(x)).sum().backward()
        torch.testing.assert_close(output, plain.index_fill(2, torch.tensor([1]), wanted))
        assert model.bias.grad.tolist() == [8, 0, 8]


def test_the_mean_is_that_of_all_positions_even_if_only_one_is_replaced():
    model, x = nn.Linear(3, 3), torch.randn(1, 4, 3)
    wanted = model(x).detach()
    wanted[:, 2] = wanted.mean(1)
    with watched(model, change("replace", "mean", positions=[2])):
        torch.testing.assert_close(model(x), wanted)


def test_what_a_run_saved_is_matched_by_sample():
    model, clean, corrupt = nn.Linear(3, 3), torch.randn(4, 5, 3), torch.randn(4, 5, 3)
    with watched(model, save(".", "output")) as source:
        for ids in ([0, 1], [2, 3]):
            source.session.set_samples(ids)
            model(clean[ids])
    order = [3, 0, 2]
    wanted = model(corrupt[order]).detach()
    wanted[:, 2] = model(clean[order])[:, 2]
    with watched(model, change("replace", source.path, positions=[2])) as seen:
        seen.session.set_samples(order)
        torch.testing.assert_close(model(corrupt[order]), wanted)
        seen.session.set_samples([7])
        with pytest.raises(runner.RunnerError, match="nothing for sample 7"):
            model(corrupt[:1])


def test_without_ids_the_same_batch_is_taken():
    model, batches = nn.Identity(), torch.randn(2, 3, 4)
    with watched(model, save(".", "output")) as source:
        for batch in batches:
            model(batch)
    with watched(model, change("replace", source.path)):
        assert all(torch.equal(model(torch.zeros(3, 4)), batch) for batch in batches)


@pytest.mark.parametrize("then", ["another call", "another step", "an evaluation"])
def test_one_saved_batch_does_not_stand_for_another(then):
    model, clean = nn.Linear(4, 4), torch.randn(3, 4)
    with watched(model, save(".", "output")) as source:
        wanted = model(clean)
    with watched(model, change("replace", source.path)) as seen:
        assert torch.equal(model(torch.zeros(3, 4)), wanted)
        if then == "another step":
            seen.session.step()
        model.train(then != "an evaluation")
        with pytest.raises(runner.RunnerError, match="saved nothing for step"), torch.set_grad_enabled(model.training):
            model(torch.ones(3, 4))


def test_a_steps_training_batch_and_its_evaluation_batch_are_kept_apart():
    model, (trained, evaluated) = nn.Identity(), torch.randn(2, 3, 4)

    def both(first, second):
        with torch.enable_grad():
            first = model.train()(first)
        with torch.no_grad():
            return first, model.eval()(second)

    with watched(model, save(".", "output")) as source:
        both(trained, evaluated)
    with watched(model, change("replace", source.path)):
        torch.testing.assert_close(both(*torch.zeros(2, 3, 4)), (trained, evaluated))


def test_patching_the_input_of_another_model_gives_the_clean_result(cli):
    common = [*TINY, "mode=eval", "hooks=none"]
    assert cli(*common, "+hooks.clean={target:'.',kind:output,action:save}").status == 0
    clean = record()["metrics"]
    patch = "+hooks.patch={target:'.',kind:output,action:replace,value:outputs/latest}"
    assert cli(*common, "init=orthogonal", "trainer.batch_size=3", patch).status == 0
    assert record()["metrics"] == pytest.approx(clean)
    assert_refused(cli(*common, patch), "saved no tensor")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": torch.ones(3), "b": torch.ones(3)}, "one tensor"),
        (torch.ones(5), "does not fit"),
        (nn.ReLU(), "cannot read"),
    ],
)
def test_a_bad_value_is_refused(content, message):
    torch.save(content, "v.pt")
    with pytest.raises(runner.RunnerError, match=message), watched(model := nn.Linear(3, 3), change("add", "v.pt")):
        model(torch.ones(2, 3))


def test_the_arguments_of_a_function_can_be_swept(cli):
    spec = "+hooks.cap={target:'.',kind:output,action:apply,fn:torch.clamp,args:{max:0}}"
    assert cli("-m", *TINY, "mode=backward", "hooks=none", spec, "++hooks.cap.args.max=-7,-9").status == 0
    assert list(runner.load(LATEST)["max"]) == [-7, -9]
    with watched(
        model := nn.Identity(), {"target": ".", "kind": "output", "action": "apply", "fn": torch.pow, "args": 2}
    ):
        assert model(torch.tensor(3.0)) == 9


@pytest.mark.parametrize(
    ("when", "fired"),
    [
        ("norm > 4 or nan_count > 0", [1, 2, 3]),
        ("1 < abs(mean) <= 5 and not max > 0", [3]),
        ("not finite(norm)", [2]),
        ("norm / zero_frac > 1e9", [0, 1, 3]),
        ("dead_frac == 1", [4]),
    ],
)
def test_a_condition_on_the_tensor(when, fired):
    with watched(model := nn.Identity(), {"target": ".", "kind": "output", "when": when}) as seen:
        for value in (1, 9, torch.nan, -5, 0):
            model(torch.full((1, 1), value))
    assert list(seen.trace.micro) == fired


def test_a_spike_of_the_loss_saves_the_batch_that_caused_it():
    model, sizes = nn.Linear(1, 1), [1, 2, 1, 50, 1, 60, 70]
    model.weight.data.fill_(1), model.bias.data.fill_(0)
    spec = save(".", ["input", "param_grad"], slot=[0, "weight"], when="loss > 3 * loss_median", limit=4)
    with watched(model, spec, step=False) as seen:
        for size in sizes:
            model.zero_grad()
            model(x := torch.full((1, 1), float(size))).sum().backward()
            x.zero_()
            seen.session.step()
    assert list(seen.trace.step) == [3, 3, 5, 5]
    assert seen.values(kind="input") == seen.values(kind="param_grad") == [[[50]], [[60]]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_repeats_a_change_that_has_used_up_its_limit(reentrant):
    block = nn.Sequential(nn.Identity(), Net(lambda self, x: x * x))
    model = Net(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=block)
    spec = {"target": "block.0", "kind": "output", "action": "scale", "factor": 2, "when": "max > 2", "limit": 1}
    gradients = []
    with watched(model, spec):
        for value in (1.0, 3.0, 3.0):
            model(x := torch.tensor([value], requires_grad=True)).backward()
            gradients.append(x.grad.item())
    assert gradients == [2, 24, 6]


def test_a_condition_that_never_holds_is_reported_once():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with watched(model, {"target": "*", "kind": "output", "when": "norm < 0"}) as seen:
        model(torch.ones(1, 2))
    assert seen.reasons() == "*: its condition never held"


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ("__import__('os').system('touch hacked') > 0", "not allowed"),
        ("norm.real > 1", "not allowed"),
        ("9**9**9 > 1", "not allowed"),
        ("nrom > 1", "norm"),
        ("norm", "not a condition"),
        ("norm >", "no condition"),
        ("-" * 400 + "1 > 0", "limit of 300"),
        (True, "must be a condition"),
        ("ratio > 1", "only an update"),
        ("loss > 1", "not known yet"),
    ],
)
def test_a_condition_is_never_code(when, message):
    with pytest.raises(runner.RunnerError, match=message):
        runner.attach(nn.Identity(), {"target": ".", "kind": "output", "action": "zero", "when": when})
