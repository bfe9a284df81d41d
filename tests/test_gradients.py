"""Awkward small cases. Each expected value is worked out by hand, or comes from plain PyTorch."""

import collections
import dataclasses
import functools
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)
from watching import CALL_KINDS, Net, leaf, linear, save, scale, watched

import runner

SEES_OVERWRITES = hasattr(leaf(1, 2).clone()[:1].relu_()._base.grad_fn, "_wrapped_node")


def test_input_of_an_in_place_relu_is_read_before_it_is_overwritten():
    relu = nn.ReLU(inplace=True)
    with watched(relu, save(".", CALL_KINDS)) as seen:
        relu(leaf(-1, 1) * 1).sum().backward()
    assert list(seen.trace.kind) == ["input", "output", "grad_output", "grad_input"]
    assert seen.values() == [[-1, 1], [0, 1], [1, 1], [0, 1]]


def test_grad_input_leaves_out_a_skip_connection():
    model, x = Net(lambda self, x: self.fc(x) + x, fc=linear([3])), leaf(1)
    with watched(model, scale("fc", "backward", 2), save(["fc", "."], "grad_input")) as seen:
        model(x).backward()
    assert seen.values(target="fc") == [[6]]
    assert seen.values(target=".") == [[7]] == [x.grad.tolist()]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_view_output_that_is_then_overwritten(factor):
    model = Net(lambda self, x: self.relu(self.fc(x)), fc=nn.Linear(1, 2), relu=nn.ReLU(inplace=True))
    model.fc.load_state_dict({"weight": torch.tensor([[1.0], [-1.0]]), "bias": torch.zeros(2)})
    x = leaf([[1], [-2]])
    with watched(model, scale("fc", "grad_output", factor), save(["fc", "relu"], "backward")) as seen:
        (model(x) * 3).sum().backward()
    assert seen.values(target="relu", kind="grad_input") == [[[[3, 0], [0, 3]]]]
    assert seen.values(target="fc", kind="grad_output") == [[[[3 * factor, 0], [0, 3 * factor]]]]
    assert x.grad.tolist() == [[[3 * factor], [-3 * factor]]]


def test_flatten_then_relu_in_place():
    model, x = Net(lambda self, x: self.flat(x * 1).relu_(), flat=nn.Flatten()), leaf([[1, -1], [-1, 1]])
    with watched(model, scale("flat", "grad_input", 2), save("flat", "backward")) as seen:
        (model(x) * torch.tensor([1, 2, 3, 4])).sum().backward()
    assert seen.values(kind="grad_output") == [[[1, 0, 0, 4]]]
    assert seen.values(kind="grad_input") == [[[[2, 0], [0, 8]]]] == [x.grad.tolist()]


def test_a_slice_that_is_overwritten_gets_only_its_own_part():
    def forward(self, x):
        base = x * 1
        self.first(base).mul_(3)
        return base

    model = Net(forward, first=Net(lambda self, x: x[:1]))
    with watched(model, save("first", "backward")) as seen:
        (model(leaf(1, 1)) * 5).sum().backward()
    assert seen.values(kind="grad_output") == [[15]]
    assert seen.values(kind="grad_input") == [[15, 0]]


def test_overwriting_a_sibling_view_adds_nothing():
    def forward(self, x):
        base = x * 1
        used = self.view(base) * 2
        return used.sum() + base.view(-1).mul_(5).sum()

    model = Net(forward, view=nn.Flatten(0))
    with watched(model, save("view", "backward")) as seen:
        model(leaf([1, 1])).backward()
    if SEES_OVERWRITES:
        assert seen.values() == [[2, 2], [[2, 2]]]
    else:
        assert seen.trace.empty and "this version of torch" in seen.reasons()


def test_a_view_read_after_its_base_was_overwritten_is_named_and_not_guessed():
    def forward(self, x):
        base = x * 1
        view = self.view(base)
        base.mul_(5)
        return (view * 2).sum()

    model = Net(forward, view=nn.Flatten(0))
    with watched(model, save("view", "backward")) as seen:
        model(leaf([1, 1])).backward()
    assert seen.trace.empty
    assert "overwritten through another tensor" in seen.reasons()
    with pytest.raises(runner.RunnerError, match="Clone that tensor"), watched(model, scale("view", "grad_output", 2)):
        model(leaf([1, 1])).backward()


@pytest.mark.parametrize(
    ("change", "own"),
    [
        ({"action": "scale", "factor": 2}, 16),
        ({"action": "clip", "max_value": 6}, 6),  # the terms 3 and 5 are each under the limit
        ({"action": "apply", "fn": torch.square}, 64),
    ],
)
def test_an_auxiliary_loss_kept_on_the_module_counts_in_grad_input(change, own):
    def forward(self, x):
        self.extra = (5 * x).sum()
        return 3 * x

    model, x = Net(lambda self, x: self.inner(x) + x, inner=Net(forward)), leaf(1)
    with watched(model, save("inner", "grad_input"), {"target": "inner", "kind": "grad_input", **change}) as seen:
        (model(x).sum() + model.inner.extra).backward()
    assert seen.values() == [[8]]
    assert list(seen.trace.norm) == [8, own]
    assert x.grad.item() == own + 1


def test_an_output_reused_inside_its_module_has_the_gradient_that_retain_grad_keeps():
    model = Net(lambda self, x: (y := x * 2, y * 3))
    with watched(model, save(".", "backward")) as seen:
        first, second = model(leaf(1))
        first.retain_grad()
        (first + second).backward()
    assert seen.values(kind="grad_output", slot="0") == [first.grad.tolist()] == [[4]]
    assert seen.values(kind="grad_output", slot="1") == [[1]]
    assert seen.values(kind="grad_input") == [[8]]


@dataclasses.dataclass(frozen=True)
class Pair:
    a: torch.Tensor
    b: torch.Tensor


Named = collections.namedtuple("Named", "a b")


@pytest.mark.parametrize(
    ("pack", "unpack", "slots"),
    [
        (lambda a, b: {"a": a, "b": b}, lambda out: out.values(), ["a", "b"]),
        (Pair, lambda out: (out.a, out.b), ["a", "b"]),
        (Named, lambda out: (out.a, out.b), ["a", "b"]),
        (lambda a, b: (a, [b, None]), lambda out: (out[0], out[1][0]), ["0", "1.0"]),
    ],
)
def test_structured_outputs_and_keyword_inputs(pack, unpack, slots):
    model = Net(lambda self, *, x: pack(2 * x, 3 * x))
    with watched(model, scale(".", "output", 10, slot=slots[1]), save(".", CALL_KINDS)) as seen:
        a, b = unpack(model(x=leaf(1)))
        (a + 5 * b).backward()
    assert list(seen.rows(kind="output", action="save").slot) == slots
    assert seen.values(kind="output") == [[2], [30]]
    assert seen.values(kind="grad_output", slot=slots[1]) == [[5]]
    assert seen.values(kind="grad_input", slot="x") == [[2 + 5 * 30]]


def test_call_is_bound_in_the_forward_pass():
    model = Net(lambda self, x: 3 * self.relu(2 * self.relu(x)), relu=nn.ReLU())
    with watched(model, save("relu", "grad_output"), {"target": "relu", "kind": "output", "call": 1}) as seen:
        model(leaf(1)).backward()
        model(leaf(1)).backward()
    assert list(zip(seen.trace.micro, seen.trace.call, seen.trace.norm)) == [
        (micro, call, norm) for micro in (0, 1) for call, norm in [(1, 2), (1, 3), (0, 6)]
    ]


def test_one_tensor_in_three_slots_has_one_gradient_and_is_changed_once():
    model, x = Net(lambda self, q, k, v: q + 2 * k + 3 * v), leaf(1)
    with watched(model, scale(".", "grad_input", 0.5)) as seen:
        model(x, x, x).backward()
    assert list(seen.trace.norm) == [x.grad.item()] == [3]
    assert "summed gradient" in seen.reasons()


@pytest.mark.parametrize("kind", ["grad_input", "grad_output"])
def test_a_module_that_returns_its_input_beside_a_skip(kind):
    model = Net(lambda self, x: 2 * self.same(x) + 5 * x, same=nn.Identity())
    with watched(model, save("same", kind)) as seen:
        model(leaf(1) * 1).backward()
    assert seen.values() == [[7]]
    assert "total" in seen.reasons()
    x = leaf(1)
    with watched(model, scale("same", kind, 10)):
        model(x * 1).backward()
    assert x.grad.item() == 25


def test_changes_on_nested_modules_apply_from_the_outside_in():
    model = nn.Sequential(nn.Sequential(linear([1])), linear([1]))
    specs = [save("0.0", "grad_output"), scale("0", "grad_output", 3), scale("1", "grad_input", 2)]
    with watched(model, *specs) as seen:
        model(leaf(1)).backward()
    assert list(zip(seen.trace.target, seen.trace.norm)) == [("1", 2), ("0", 6), ("0.0", 6)]


def test_two_backward_passes_in_a_step_each_get_rows():
    model = linear([3])
    with watched(model, save(".", ["backward", "param_grad"])) as seen:
        out = model(leaf(2))
        out.backward(retain_graph=True)
        (10 * out).backward()
    assert seen.values(kind="grad_input") == [[3], [30]]
    assert seen.values(kind="param_grad") == [[[22]]]


def test_create_graph_keeps_the_second_derivative_and_credits_it_to_the_module():
    model, x = Net(lambda self, x: self.cube(x) + x * x, cube=Net(lambda self, x: x**3)), leaf(2)
    with watched(model, save("cube", "grad_input")) as seen:
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        slope.backward()
    assert (slope.item(), x.grad.item()) == (3 * 4 + 2 * 2, 6 * 2 + 2)
    assert seen.values() == [[12], [12]]


def test_a_gradient_that_was_not_asked_for_gets_no_partial_row():
    model = Net(lambda self, x: self.fc(x) + 7 * x, fc=linear([3]))
    with watched(model, save(".", "grad_input")) as seen:
        torch.autograd.grad(model(leaf(1)), model.fc.weight)
    assert seen.trace.empty


def test_autocast_casts_a_leaf_once_for_two_modules():
    model = Net(lambda self, x: self.a(x) + self.b(x), a=linear([2]), b=linear([3]))
    with watched(model, save(["a", "b"], "grad_input")) as seen:
        with torch.autocast("cpu", torch.bfloat16):
            out = model(leaf([1]))
        out.backward()
    assert (seen.values(target="a"), seen.values(target="b")) == ([[[2]]], [[[3]]])


def test_a_parameter_as_output_fires_once_for_each_micro_batch():
    model = Net(lambda self, x: self.table() * x, table=Net(lambda self: self.value, value=nn.Parameter(torch.ones(1))))
    with watched(model, save("table", "grad_output")) as seen:
        for x in (3, -1):
            model(x).backward()
    assert seen.values() == [[3], [-1]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_rows_and_the_noise_of_a_plain_run(reentrant):
    def run(wrap):
        torch.manual_seed(0)
        block = Net(lambda self, x: self.act(self.fc(self.act(self.fc(x)))), fc=nn.Linear(3, 3), act=nn.Tanh())
        model = Net(lambda self, x: wrap(self.block, wrap(self.block, x)), block=block)
        noise = {"target": "block.fc", "kind": "output", "action": "noise", "std": 0.5}
        specs = [noise, scale("block.act", "input", 2, call=2), {"target": "**", "kind": CALL_KINDS}]
        specs.append({"target": "block.act", "op": "tanh", "kind": CALL_KINDS})
        with watched(model, *specs) as seen:
            losses = [model(torch.randn(2, 3, requires_grad=True)).sum() for _ in range(2)]
            for loss in losses:
                loss.backward()
        keys = ["hook", "target", "kind", "micro", "call"]
        return seen.trace.sort_values(keys)[[*keys, "phase", "norm"]].values.tolist(), block.fc.weight.grad

    rows, gradient = run(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    plain_rows, plain_gradient = run(lambda block, x: block(x))
    assert [row[:-1] for row in rows] == [row[:-1] for row in plain_rows]
    assert [row[-1] for row in rows] == pytest.approx([row[-1] for row in plain_rows], rel=1e-5)
    torch.testing.assert_close(gradient, plain_gradient)


def test_a_reentrant_checkpoint_around_the_whole_model_is_training():
    model = linear([3])
    with watched(model, save(".", CALL_KINDS, phase="train")) as seen:
        checkpoint(model, leaf(2), use_reentrant=True).backward()
    assert seen.values() == [[2], [6], [1], [3]]


def test_changing_an_op_in_a_checkpointed_function_is_refused():
    model = Net(lambda self, x: checkpoint(torch.tanh, x, use_reentrant=False))
    with (
        pytest.raises(runner.RunnerError, match="checkpoint a module"),
        watched(model, scale(".", "output", 2, op="tanh")),
    ):
        model(leaf(1))


@pytest.mark.parametrize("backward", [True, False])
def test_no_activation_outlives_its_graph(backward):
    kept = []

    def forward(self, x):
        hidden = self.fc(x)  # a view, for a 3-D input
        kept.append(weakref.ref(hidden.untyped_storage()))
        return self.act(hidden).sum()

    model = Net(forward, fc=nn.Linear(4, 4), act=nn.GELU())
    gc.disable()
    try:
        with watched(model, {"target": "**", "kind": CALL_KINDS}):
            loss = model(torch.ones(2, 2, 4, requires_grad=True))
            assert kept[0]() is not None
            if backward:
                loss.backward()
            del loss
            assert kept[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients_the_phase_is_eval(context):
    model = nn.Sequential(linear([-3]), nn.ReLU(inplace=True))
    with (
        watched(
            model,
            save("*", CALL_KINDS),
            scale("1", "grad_output", 2),
            {"target": "0", "kind": "input", "phase": "train"},
        ) as seen,
        context(),
    ):
        model(torch.ones(1))
    assert set(seen.trace.phase) == {"eval"}
    assert seen.values() == [[1], [-3], [-3], [0]]
    assert "no step in phase train" in seen.reasons()


def test_a_packed_sequence_through_a_recurrent_module():
    torch.manual_seed(0)
    gru, x = nn.GRU(2, 3), torch.randn(4, 2, 2)
    packed = nn.utils.rnn.pack_padded_sequence(x.requires_grad_(), [4, 2])
    with watched(gru, save(".", "backward")) as seen:
        output, last = gru(packed)
        loss = output.data.square().sum() + last.sum()
        expected = torch.autograd.grad(loss, [packed.data, output.data, last], retain_graph=True)
    found = [
        seen.tensors(kind="grad_input", slot="0.data"),
        seen.tensors(slot="0.data", kind="grad_output"),
        seen.tensors(slot="1"),
    ]
    torch.testing.assert_close([each[0] for each in found], list(expected))


def test_torch_func_transforms_are_named_and_unharmed():
    model = linear([3])
    with watched(model, save(".", CALL_KINDS)) as seen:
        slopes = torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.ones(2, 1))
    assert slopes.tolist() == [[3], [3]]
    assert "torch.func" in seen.reasons()


def test_a_vectorised_jacobian_is_named_and_unharmed():
    model = linear([1, 2], [3, 4])
    with watched(model, "backward_norms") as seen:
        assert torch.autograd.functional.jacobian(model, torch.ones(2), vectorize=True).tolist() == [[1, 2], [3, 4]]
    assert "Jacobian" in seen.reasons()


class Again(torch.autograd.Function):
    """A reentrant checkpoint of the user's own."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(x := ctx.x.detach().requires_grad_()).backward(gradient)
        return None, x.grad


def save_every_op():
    return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)


WRAPS = {
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "own": Again.apply,
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=save_every_op),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("outer", "inner"),
    [*itertools.product(["non-reentrant", "reentrant"], repeat=2), ("own", "own"), ("selective", None)],
)
@pytest.mark.parametrize("end_step_early", [False, True])
def test_nested_checkpoints_around_a_shared_module(outer, inner, end_step_early):
    def run(outer, inner):
        def call(name, function, x):
            return WRAPS[name](function, x) if name else function(x)

        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        model = Net(lambda self, x: call(outer, lambda y: self.a(call(inner, self.a, self.a(y))), x), a=block)
        specs = [
            scale("a.0", "output", {"from": 3, "to": 0, "over": 1}, call=1, at=0),
            save("a.0", "grad_output", at=0),
        ]
        with watched(model, *specs, {"target": "a.1", "kind": "output", "stats": ["hist"], "at": 0}) as seen:
            loss = model(torch.ones(2, 2, 3, requires_grad=True)).sum()
            if end_step_early:
                seen.session.step()
            loss.backward()
        return block[0].weight.grad, list(seen.trace.call), list(seen.trace.norm)

    torch.testing.assert_close(run(outer, inner), run(None, None))


def test_reentrant_checkpoints_of_a_model_in_eval_mode_are_still_training():
    model = nn.Sequential(linear([2]), linear([3]), linear([5]), linear([7])).eval()
    with watched(model, save("*", "grad_output", phase="train")) as seen:
        checkpoint_sequential(model, 2, leaf(1), use_reentrant=True).backward()
    assert seen.values() == [[1], [7], [35], [105]]


def test_changing_a_returned_inputs_gradient_keeps_its_memory_shared():
    def forward(self, x):
        hidden = x * 1
        self.same(hidden).relu_()
        return hidden

    model, x = Net(forward, same=nn.Identity()), leaf(-1, 1)
    with watched(model, scale("same", "grad_output", 3)):
        (out := model(x)).sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([0, 1], [0, 3])


def test_a_returned_parameter_is_changed_once_for_each_use():
    model = Net(lambda self: self.value, value=nn.Parameter(torch.ones(1)))
    with watched(model, scale(".", "grad_output", 0.5)) as seen:
        (3 * model() + 4 * model()).backward()
    assert (list(seen.trace.norm), model.value.grad.item()) == ([2, 1.5], 3.5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_and_arguments_that_contain_themselves():
    model, state = Net(lambda self, x, state=None: x * 2), {"seen": torch.ones(1)}
    state["self"] = state
    with watched(model, scale(".", "input", 5)) as seen:
        assert model(torch.ones(1), state).item() == 10
        assert torch.jit.trace(model, torch.ones(1), check_trace=False)(torch.ones(1)).item() == 2
    assert list(seen.trace.slot) == ["0", "1.seen"]
