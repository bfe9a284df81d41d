"""A gradient's row is what `backward` has made, before any clipping. A scale is divided out only if it has one."""

import copy
import weakref

import pytest
import torch
from support import record
from torch import nn
from watching import linear, save, watched

import runner
from runner.cli import watched as block

X = torch.randn(3, 2, 8, 4, generator=torch.Generator().manual_seed(0))  # steps, micro-batches
SPECS = [{"target": "**", "kind": "param_grad", "slot": "weight"}, {"kind": "grad_norm"}]


@pytest.fixture(autouse=True)
def no_summary(monkeypatch):
    monkeypatch.setattr(block, "_summarise", lambda path: None)


def by_data(model):
    for each in model.parameters():
        each.grad.data.clamp_(-0.01, 0.01)


def by_a_new_tensor(model):
    for each in model.parameters():
        each.grad = each.grad / 100


CLIPPINGS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "with_norm": lambda model: nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, torch.tensor(9.0)),
    "data": by_data,
    "new_tensor": by_a_new_tensor,
    "twice": lambda model: (by_data(model), nn.utils.clip_grad_norm_(model.parameters(), 0.001)),
    "hook": lambda model: None,
}


@pytest.mark.parametrize("way", ["watch", "attach"])
@pytest.mark.parametrize("clipping", CLIPPINGS)
@pytest.mark.parametrize("scaled", [False, True])
def test_every_way_of_clipping(way, clipping, scaled):
    torch.manual_seed(0)
    model, norms, totals = nn.Linear(4, 1), [], []
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled=scaled)
    if clipping == "hook":
        model.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    with runner.watch(SPECS, "run") if way == "watch" else runner.attach(model, SPECS, "run") as session:
        for batches in X:
            errors = 2 * (batches @ model.weight.detach().T + model.bias.detach() - 5) / 8
            weight, bias = (errors * batches).sum((0, 1)).norm(), errors.sum()
            norms.append(weight.item()), totals.append(weight.hypot(bias).item())
            for x in batches:
                scaler.scale((model(x) - 5).square().mean()).backward()
            scaler.unscale_(optimizer), CLIPPINGS[clipping](model)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            if way == "attach":
                session.step()
    assert list(runner.load(session).norm) == pytest.approx(norms, rel=1e-5)
    assert list(runner.load_metrics(session).grad_norm) == pytest.approx(totals, rel=1e-5)


def test_a_hook_that_clips_in_place_leaves_a_note_and_no_row():
    model = linear([1])
    model.weight.register_hook(lambda gradient: gradient.clamp_(max=1))
    with watched(model, *SPECS) as seen:
        model(torch.tensor([8.0])).backward()
    assert seen.trace.empty and "a hook of yours" in seen.reasons() and model.weight.grad == 1
    assert "grad_norm" not in runner.load_metrics(seen.path)


def test_a_row_that_is_withdrawn_leaves_no_file_and_spends_no_limit():
    model = linear([1])
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with watched(model, save(".", "param_grad", limit=2), optimizer=optimizer, step=False) as seen:
        for _ in range(3):
            for value in (1.0, 2.0, 4.0):
                model(torch.tensor([value])).backward()
            optimizer.step(), optimizer.zero_grad(), seen.session.step()
    assert seen.values() == [[[7]], [[7]]] and len(list(seen.path.glob("tensors/*"))) == 2


def test_a_closure_of_several_passes_gives_the_rows_and_the_loss_of_its_whole_first_evaluation():
    model, firsts = nn.Linear(4, 1), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        losses = [(model(x) - 5).square().mean() for x in X[0]]
        for loss in losses:
            loss.backward()
        firsts.append((sum(losses).item(), model.weight.grad.norm().item()))
        return sum(losses).detach()

    with runner.watch(SPECS, "run") as session:
        optimizer.step(closure)
    assert len(firsts) > 1
    assert (runner.load_metrics(session).loss.item(), runner.load(session).norm.item()) == pytest.approx(firsts[0])


class OwnScaler(torch.amp.GradScaler):
    """As FSDP's does, it scales without its base class."""

    def scale(self, loss):
        if self._scale is None:
            self._lazy_init_scale_growth_tracker(loss.device)
        return loss * self._scale


@pytest.mark.parametrize("second_scale", [None, 8.0])
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, OwnScaler])
def test_a_scale_is_divided_out_of_what_was_scaled_and_nothing_else(second_scale, kind):
    with runner.watch({"target": "**", "has_params": True, "kind": ["grad_output", "param_grad"]}, "run") as session:
        first, second = nn.Sequential(linear([1])), nn.Sequential(linear([1]))
        optimizers = [torch.optim.SGD(model.parameters(), 0) for model in (first, second)]
        scalers = [kind("cpu", 1024.0), torch.amp.GradScaler("cpu", second_scale or 1.0, enabled=bool(second_scale))]
        for _ in range(2):
            losses = [first(torch.tensor([2.0])).sum() * 3, second(torch.tensor([5.0])).sum() * 7]
            for loss, scaler in zip(losses, scalers):
                (scaler.scale(loss) / 2).backward()
            for optimizer, scaler in zip(optimizers, scalers):
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    rows = runner.load(session).groupby(["target", "kind"]).norm.apply(list)
    assert rows.tolist() == [[1.5] * 2, [3] * 2, [3.5] * 2, [17.5] * 2]
    assert list(runner.load_metrics(session).loss) == [20.5] * 2 and not record("run")["notes"]


def in_two_halves(model, x, scaler):
    hidden = model[0](x)
    cut = hidden.detach().requires_grad_()
    scaler.scale(model[1](cut).square().mean()).backward()
    hidden.backward(cut.grad)


def by_the_first_gradient(model, x, scaler):
    model(x).square().mean().backward(scaler.scale(torch.ones(())))


def by_a_number(model, x, scaler):
    scaler.scale(torch.ones(()))
    (model(x).square().mean() * scaler.get_scale()).backward()


def assigned(model, x, scaler):
    gradients = torch.autograd.grad(scaler.scale(model(x).square().mean()), list(model.parameters()))
    for each, gradient in zip(model.parameters(), gradients):
        each.grad = gradient


def plain_figures(model, x):
    """The loss, and the norms of the gradients of the first layer's output, of its weight, and of all weights."""
    hidden = model[0](x)
    loss = model[1](hidden).square().mean()
    of_hidden, *of_weights = torch.autograd.grad(loss, [hidden, *model.parameters()])
    total = torch.cat([each.flatten() for each in of_weights]).norm()
    return [each.item() for each in (loss, of_hidden.norm(), of_weights[0].norm(), total)]


@pytest.mark.parametrize("backward", [in_two_halves, by_the_first_gradient, by_a_number, assigned])
@pytest.mark.parametrize(("clipping", "fused"), [("norm", False), ("data", False), (None, False), (None, True)])
def test_a_scale_that_the_graph_does_not_show(backward, clipping, fused):
    model, true = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    scaler, twin = torch.amp.GradScaler("cpu", growth_interval=1), copy.deepcopy(model)
    specs = [{"target": "0", "kind": "grad_output"}, {"target": "0", "kind": "param_grad", "slot": "weight"}, SPECS[1]]
    with watched(model, *specs, step=False) as seen:
        for x in X[:, 0]:
            twin.load_state_dict(model.state_dict())
            true.append(plain_figures(twin, x))
            backward(model, x, scaler)
            if clipping:
                scaler.unscale_(optimizer), CLIPPINGS[clipping](model)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), seen.session.step()
    losses, of_hidden, of_weight, totals = map(list, zip(*true))
    metrics = runner.load_metrics(seen.path)
    assert list(seen.rows(kind="param_grad").norm) == pytest.approx(of_weight, rel=1e-5)
    assert list(metrics.grad_norm) == pytest.approx(totals, rel=1e-5)
    if backward in (in_two_halves, assigned):
        assert list(seen.rows(kind="grad_output").norm) == pytest.approx(of_hidden, rel=1e-5)
        assert not seen.reasons()
    else:
        assert seen.rows(kind="grad_output").empty and "loss" not in metrics and "factor" in seen.reasons()
    if backward is in_two_halves:
        assert list(metrics.loss) == pytest.approx(losses)


def test_a_tensor_that_was_saved_before_its_scale_was_known_is_left_out():
    model = nn.Sequential(linear([1], [2]), linear([1, 1]))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu")
    with watched(model, save("0", ["grad_output", "param_grad"]), optimizer=optimizer, step=False) as seen:
        for _ in range(2):
            in_two_halves(model, torch.ones(1), scaler)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), seen.session.step()
    assert list(seen.trace.step) == [1, 1] and seen.values() == [[6, 6], [[6], [6]]]
    assert "factor" in seen.reasons()


def test_a_loop_may_stop_using_its_scaler():
    model = linear([1])
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu")
    with watched(model, *SPECS, optimizer=optimizer) as seen:
        scaler.scale(model(torch.tensor([2.0]))).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), seen.session.step()
        model(torch.tensor([3.0])).backward()
        optimizer.step()
    assert list(seen.trace.norm) == [2, 3]


def through_data(gradient):
    gradient.data.clamp_(max=1)


@pytest.mark.parametrize(
    "register",
    [
        lambda weight: weight.register_hook(through_data),
        lambda weight: weight.register_hook(lambda gradient: gradient.data.clamp_(max=1)),
        lambda weight: weight.register_post_accumulate_grad_hook(lambda each: through_data(each.grad)),
    ],
)
@pytest.mark.parametrize("width", [1, 2**20 + 1])
def test_a_hook_that_clips_through_data_leaves_a_note_and_no_row(register, width):
    model = nn.Linear(width, 1, bias=False)
    register(model.weight)
    with watched(model, *SPECS) as seen:
        model(torch.full([width], 8.0)).backward()
    assert seen.trace.empty and "a hook of yours" in seen.reasons() and model.weight.grad.max() == 1
    assert "grad_norm" not in runner.load_metrics(seen.path)


def test_a_hook_that_only_looks_costs_no_row():
    model = linear([1])
    model.weight.register_hook(lambda gradient: None)
    model.weight.register_post_accumulate_grad_hook(lambda weight: None)
    with watched(model, *SPECS) as seen:
        model(torch.tensor([8.0])).backward(), model(torch.tensor([1.0])).backward()
    assert list(seen.trace.norm) == [9] and not seen.reasons()


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_large_gradient_is_read_at_its_hook_and_not_kept(passes, scaled):
    model, given, x = nn.Linear(2**20 + 1, 1), [], torch.rand(2**20 + 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu", enabled=scaled)
    model.weight.register_hook(lambda each: given.append(weakref.ref(each.untyped_storage())) or each.clamp(max=0.1))
    with watched(model, *SPECS, optimizer=optimizer, step=False) as seen:
        for _ in range(2):
            for _ in range(passes):
                scaler.scale(model(x)).backward()
            assert not any(each() for each in given)
            seen.session.grads_ready()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), seen.session.step()
    metrics, norm = runner.load_metrics(seen.path), x.double().norm().item()
    if passes == 1:
        assert list(seen.trace.norm) == pytest.approx([norm] * 2) and not seen.reasons()
        assert list(metrics.grad_norm) == pytest.approx([(norm**2 + 1) ** 0.5] * 2)
    else:
        assert seen.trace.empty and "grad_norm" not in metrics and "a hook of yours" in seen.reasons()


@pytest.mark.parametrize("clipping", ["hook", "norm", "data", "new_tensor"])
def test_an_assigned_gradient_is_read_whole_or_left_out(clipping):
    model = linear([1])
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with watched(model, *SPECS, optimizer=optimizer) as seen:
        (model.weight.grad,) = torch.autograd.grad(model(torch.tensor([8.0])), [model.weight])
        CLIPPINGS[clipping](model), optimizer.step()
    if clipping in ("hook", "norm"):  # The first of them does nothing here.
        assert list(seen.trace.norm) == [8] and not seen.reasons()
    else:
        assert seen.trace.empty and "set by hand" in seen.reasons()
        assert "grad_norm" not in runner.load_metrics(seen.path)


def test_what_a_hook_was_given_keeps_its_scale_after_the_unscaling():
    model = linear([1])
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu")
    model.weight.register_hook(lambda gradient: gradient.clamp(max=1))
    with watched(model, *SPECS, optimizer=optimizer) as seen:
        scaler.scale(model(torch.tensor([8.0]))).backward()
        scaler.unscale_(optimizer), seen.session.grads_ready(), scaler.step(optimizer)
    assert list(seen.trace.norm) == list(runner.load_metrics(seen.path).grad_norm) == [8]
