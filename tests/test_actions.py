"""Actions, amounts, ops and extra statistics."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from watching import Net, leaf, linear, save, scale, watched

import runner


def through(spec, *values, module=None):
    """The output and the input's gradient of a model that doubles nothing, with one change on its output."""
    model, x = module or Net(lambda self, x: x * 1), leaf(*values)
    with watched(model, {"target": ".", "kind": "output", **spec}) as seen:
        out = model(x)
        out.sum().backward()
    assert seen.trace.norm.item() == pytest.approx(out.norm().item())
    return out.tolist(), x.grad.tolist(), seen.trace.iloc[0]


@pytest.mark.parametrize(
    ("spec", "output", "gradient"),
    [
        ({"action": "scale", "factor": -2}, [-6, 8], [-2, -2]),
        ({"action": "scale", "factor": 2, "units": [1]}, [3, -8], [1, 2]),
        ({"action": "zero"}, [0, 0], [0, 0]),
        ({"action": "zero", "units": 0}, [0, -4], [0, 1]),
        ({"action": "clip", "max_value": 3.5}, [3, -3.5], [1, 0]),
        ({"action": "clip", "max_norm": 10}, [3, -4], [1, 1]),
        ({"action": "clip", "max_norm": 1}, [0.6, -0.8], [1 / 5 + 3 / 125, 1 / 5 - 4 / 125]),
        ({"action": "apply", "fn": "torch.abs"}, [3, 4], [1, -1]),
        ({"action": "apply", "fn": torch.relu_}, [3, 0], [1, 0]),
    ],
)
def test_a_forward_change_is_part_of_the_graph(spec, output, gradient):
    found = through(spec, 3, -4)
    assert (found[0], found[1]) == (pytest.approx(output), pytest.approx(gradient))


def test_zero_removes_a_nan_and_clip_survives_zeros():
    assert through({"action": "zero"}, float("nan"))[0] == [0]
    assert through({"action": "clip", "max_norm": 1}, 0, 0)[:2] == ([0, 0], [1, 1])


def test_specs_run_in_order_and_each_row_shows_its_own_result():
    model = nn.Identity()
    with watched(model, save(".", "input"), scale(".", "input", 2), scale(".", "input", 5), save(".", "input")) as seen:
        assert model(x := torch.ones(1)).item() == 10
    assert list(seen.trace.norm) == [1, 2, 10, 10]
    assert list(seen.trace.amount.fillna(0)) == [0, 2, 5, 0]
    assert x.item() == 1


@pytest.mark.parametrize(
    ("model", "shape", "unit"),
    [
        (nn.Sequential(nn.Conv1d(3, 3, 1), nn.Tanh()), (3, 3, 3), (slice(None), 1)),
        (nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh()), (3, 3, 3, 3), (slice(None), 1)),
        (nn.Sequential(nn.Linear(3, 3), nn.Tanh()), (3, 3, 3), (..., 1)),
    ],
)
@pytest.mark.parametrize("target", ["0", "1"])
def test_units_are_channels_or_features(model, shape, unit, target):
    x = torch.rand(shape)
    expected = model(x).detach()
    expected[unit] = 0
    with watched(
        model, {"target": target, "kind": "output", "action": "zero", "units": [1], "stats": "dead_frac"}
    ) as seen:
        assert torch.equal(model(x), expected)
    assert seen.trace.dead_frac.item() == 1 / 3


def test_a_unit_that_does_not_exist():
    with pytest.raises(runner.RunnerError, match=r"no unit 2.*units 0 to 1"):
        through({"action": "zero", "units": [2]}, 1, 1)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"factor": {"from": 0, "to": 1, "over": 2}, "start": 1}, {1: 0, 2: 0.5, 3: 1, 4: 1}),
        ({"factor": lambda step: step * step, "every": 2}, {0: 0, 2: 4, 4: 16}),
        ({"factor": "math.exp2", "at": [1, 3]}, {1: 2, 3: 8}),
        ({"factor": "3", "start": 1, "stop": 4, "every": 2}, {1: 3, 3: 3}),
    ],
)
def test_amounts_and_schedules(fields, expected):
    model, outputs = nn.Identity(), []
    with watched(model, {"target": ".", "kind": "output", "action": "scale", **fields}, step=False) as seen:
        for _ in range(5):
            outputs.append(model(torch.ones(1)).item())
            seen.session.step()
    assert dict(zip(seen.trace.step, seen.trace.amount)) == expected
    assert outputs == [expected.get(step, 1) for step in range(5)]


def test_noise_has_its_own_seeded_stream():
    def draws(seed):
        torch.manual_seed(seed)
        model, state = nn.Identity(), torch.get_rng_state()
        with watched(model, {"target": ".", "kind": "output", "action": "noise", "std": 2}) as seen:
            found = [model(torch.zeros(20_000)), model(torch.zeros(20_000))]
            seen.session.step()
            found.append(model(torch.zeros(20_000)))
        assert torch.equal(torch.get_rng_state(), state)
        return torch.stack(found)

    first = draws(0)
    assert first.std(1).tolist() == pytest.approx([2, 2, 2], rel=0.03)
    assert torch.equal(first, draws(0))
    assert torch.cat([first, draws(1)]).corrcoef().triu(1).abs().max() < 0.05


def as_statement(function):
    def forward(self, x):
        y = x * 1
        function(self, y)
        return y

    return forward


RELUS = {
    "module": (lambda self, x: self.relu(x * 1), {"target": "relu"}),
    "module as a statement": (as_statement(lambda self, y: self.relu(y)), {"target": "relu"}),
    "function": (lambda self, x: F.relu(x), {"op": "relu"}),
    "function in place": (lambda self, x: F.relu(x * 1, inplace=True), {"op": "relu"}),
    "method as a statement": (as_statement(lambda self, y: y.relu_()), {"op": "relu"}),
}


@pytest.mark.parametrize("name", RELUS)
def test_bypass_and_scale_on_every_spelling_of_relu(name):
    forward, where = RELUS[name]
    model = Net(forward, relu=nn.ReLU(inplace=True))
    assert through({"action": "bypass", **where}, -1, 2, module=model)[:2] == ([-1, 2], [1, 1])
    assert through({"action": "scale", "factor": 3, **where}, -1, 2, module=model)[:2] == ([0, 6], [0, 3])


def test_bypass_needs_equal_shapes():
    with pytest.raises(runner.RunnerError, match=r"takes \[2\] and returns \[1\]"):
        through({"action": "bypass"}, 1, 1, module=linear([1, 1]))


def test_ops_have_one_name_and_belong_to_their_own_module():
    def forward(self, x):
        x = 1 + self.child(x)
        x += 1
        return torch.add(x, x.size(0)).add_(1) / 2

    model = Net(forward, child=Net(lambda self, x: self.deeper(x + 10), deeper=Net(lambda self, x: x + 100)))
    with watched(model, save(".", "output", op="*"), {"target": "child", "op": "add", "kind": "output"}) as seen:
        model(torch.zeros(1))
    rows = list(zip(seen.trace.target, seen.trace.op, seen.trace.call, seen.trace.norm))
    assert rows == [("child", "add", 0, 10), *[(".", "add", i, 111 + i) for i in range(4)], (".", "div", 0, 57)]


def test_an_op_that_is_never_called_is_named():
    model = nn.Tanh()
    with watched(model, save(".", "output", op=["tanh", "relu"])) as seen:
        model(torch.ones(1))
    assert seen.reasons() == ".: no target's own forward called relu"


def test_integer_tensors_are_left_alone_and_that_is_said():
    model = nn.Embedding(3, 1)
    with watched(model, scale(".", "input", 0.5)) as seen:
        assert torch.equal(model(torch.tensor([2])), model.weight[2:])
    assert "integer" in seen.reasons()


@pytest.mark.parametrize("spoiler", [[], [float("nan"), float("inf")]])
def test_hist_counts_the_finite_values(spoiler):
    x, model = torch.randn(1000, generator=torch.Generator().manual_seed(0)), nn.Identity()
    with watched(model, {"target": ".", "kind": "output", "stats": ["hist"]}) as seen:
        model(torch.cat([x, torch.tensor(spoiler)]))
    row = seen.trace.iloc[0]
    assert (row.hist_min, row.hist_max) == (x.min().item(), x.max().item())
    assert list(row["hist"]) == torch.histc(x.double(), 32).tolist()


def test_dead_is_not_sparse_and_saturation_follows_the_function():
    model = Net(
        lambda self, x: (self.relu(x), self.tanh(x), self.sigmoid(x)),
        relu=nn.ReLU(),
        tanh=nn.Tanh(),
        sigmoid=nn.Sigmoid(),
    )
    with watched(model, {"target": "*", "kind": "output", "stats": ["dead_frac", "saturated_frac"]}) as seen:
        model(torch.tensor([[-9.0, -1, 3, 0.5], [-3, 1, -1, 9]]))
    assert list(seen.trace.dead_frac) == [1 / 4, 0, 0]
    assert list(seen.trace.saturated_frac)[1:] == [4 / 8, 2 / 8]


def test_a_users_statistic_can_harm_nothing():
    Path("mine.py").write_text("import torch\ndef peak(t):\n    torch.rand(1)\n    return t.abs_().max()\n")
    model, state = nn.Identity(), torch.get_rng_state()
    with watched(model, {"target": ".", "kind": "output", "stats": ["mine.peak", len]}) as seen:
        assert model(torch.tensor([-3.0, 1])).tolist() == [-3, 1]
    assert dict(seen.trace.extra[0]) == {"mine.peak": 3, "len": 2}
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(runner.RunnerError, match="not one real number"):
        through({"stats": "torch.abs"}, 1, 2)


class Doubles(nn.Module):
    def forward(self, x):
        return x.mul_(2).relu_()


@pytest.mark.parametrize("kind", ["input", "output"])
@pytest.mark.parametrize("uses_result", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_change_reaches_the_caller_of_a_module_that_works_in_place(kind, uses_result, mode):
    def forward(self, x):
        result = self.act(hidden := self.fc(x))
        return result if uses_result else hidden

    model = Net(forward, fc=linear([3]), act=Doubles())
    with watched(model, {"target": "act", "kind": kind, "action": "scale", "factor": 5}), mode():
        outputs = [model(torch.ones(1)) for _ in range(2)]
        if mode is torch.enable_grad:
            sum(outputs).backward()
            assert model.fc.weight.grad.item() == 20
    assert [each.item() for each in outputs] == [30, 30]


def test_a_module_still_adds_to_the_callers_list_when_a_tensor_in_it_is_changed():
    model, cache = Net(lambda self, cache: cache.append(cache[0] + 1) or cache[1]), [torch.ones(1)]
    with watched(model, {"target": ".", "kind": "input", "action": "scale", "factor": 5}):
        assert model(cache).item() == 6
    assert [each.item() for each in cache] == [1, 6]
