"""The parameter kinds: once a step, true, and right around each optimizer."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from watching import Net, leaf, linear, save, scale, watched

import runner


def sgd(model, lr=1.0, **options):
    return torch.optim.SGD(model.parameters(), lr, **options)


@pytest.mark.parametrize("target", ["**", "a.weight", "b.weight", ["a", "b"]])
def test_a_tied_weight_is_changed_once_under_either_name(target):
    model = Net(lambda self, x: self.a(x) + self.b(x), a=linear([1]), b=linear([1]))
    model.b.weight = model.a.weight
    with watched(model, scale(target, "param_grad", 0.5)) as seen:
        model(torch.ones(1)).backward()
    assert list(seen.trace.norm) == [model.a.weight.grad.item()] == [1]


def test_micro_batches_are_summed_before_one_change():
    model = linear([5])
    optimizer = sgd(model)
    with watched(model, scale(".", "param_grad", 0.5), save(".", ["param", "update"]), optimizer=optimizer) as seen:
        for x in (3.0, -1.0):
            model(torch.tensor([x])).backward()
        optimizer.step()
    assert list(zip(seen.trace.kind, seen.trace["mean"])) == [("param_grad", 1), ("param", 5), ("update", -1)]
    assert seen.rows(kind="update").ratio.item() == 1 / 5
    assert model.weight.item() == 4


def test_grads_ready_reads_what_the_loop_has_made_of_the_gradient():
    model = linear([1])
    optimizer = sgd(model)
    with watched(model, save(".", "param_grad"), optimizer=optimizer, step=False) as seen:
        for call_it in (True, False):
            optimizer.zero_grad()
            model(torch.tensor([8.0])).backward()
            if call_it:
                model.weight.grad.data /= 2
                seen.session.grads_ready()
            nn.utils.clip_grad_value_(model.parameters(), 2)
            optimizer.step()
            seen.session.step()
    assert seen.values() == [[[4]], [[8]]]
    assert list(seen.trace.seq) == [0, 1]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("when", ["at the step", "ready", "unscaled and ready"])
def test_the_loss_scale_is_removed(fused, when):
    model = linear([2])
    optimizer, scaler = sgd(model, fused=fused), torch.amp.GradScaler("cpu")
    clip = {"target": ".", "kind": ["grad_input", "param_grad"], "action": "clip", "max_value": 1}
    with watched(model, save(".", ["backward", "param_grad"]), clip, optimizer=optimizer, scaler=scaler) as seen:
        scaler.scale(3 * model(x := leaf(1))).backward()
        if when == "unscaled and ready":
            scaler.unscale_(optimizer)
        if when != "at the step":
            seen.session.grads_ready()
        scaler.step(optimizer)
        scaler.update()
    assert seen.values() == [[3], [6], [[3]]]
    assert (model.weight.item(), x.grad.item()) == (1, 65536)
    assert "step" not in vars(scaler)


def test_the_step_that_overflows_is_recorded():
    model = linear([2])
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    with watched(model, save(".", ["param_grad", "update"]), optimizer=optimizer, scaler=scaler, step=False) as seen:
        for x in (1e38, 1.0):
            scaler.scale(model(torch.tensor([x]))).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            seen.session.step()
    assert seen.values(kind="param_grad") == [[[float("inf")]], [[1]]]
    assert list(seen.rows(kind="update").step) == [1]
    assert "skipped" in seen.reasons()


def test_a_sparse_gradient_counts_its_implicit_zeros_and_stays_sparse():
    table = nn.Embedding(4, 1, sparse=True)
    clip = {"target": ".", "kind": "param_grad", "action": "clip", "max_value": 1.5}
    with watched(table, save(".", "param_grad", stats=["dead_frac"]), clip) as seen:
        table(torch.tensor([1, 1, 2])).sum().backward()
    row, dense = seen.trace.iloc[0], torch.tensor([0.0, 2, 1, 0])
    assert [row.norm, row["std"], row.zero_frac, row.numel, row.dead_frac] == pytest.approx(
        [5**0.5, dense.std().item(), 0.5, 4, 0.5]
    )
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().flatten().tolist() == [0, 1.5, 1, 0]


def test_zeroing_the_update_freezes_despite_weight_decay():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    plain, before = copy.deepcopy(model), copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.1, weight_decay=0.5) for each in (model, plain)]
    specs = [
        {"target": "0", "kind": "update", "action": "zero"},
        {"target": "1.weight", "kind": "update", "action": "zero", "units": [0]},
    ]
    with watched(model, *specs, optimizer=optimizers[0]):
        for each, optimizer in zip((model, plain), optimizers):
            each(torch.ones(2)).sum().backward()
            optimizer.step()
    assert torch.equal(model[0].weight, before[0].weight)
    assert torch.equal(model[1].weight, torch.stack([before[1].weight[0], plain[1].weight[1]]))


def test_changing_a_parameter_comes_before_its_update():
    model = linear([5])
    optimizer = sgd(model)
    with watched(model, {"target": ".", "kind": "param", "action": "clip", "max_value": 3}, optimizer=optimizer):
        model(torch.ones(1)).backward()
        optimizer.step()
    assert model.weight.item() == 2


def test_param_is_from_before_the_step_even_if_attach_has_no_optimizer():
    model = linear([5])
    with watched(model, save(".", "param")) as seen:
        model(torch.ones(1)).backward()
        sgd(model).step()
    assert seen.values() == [[[5]]]


@pytest.mark.parametrize("ready", [False, True])
def test_a_gan_reads_each_model_at_its_own_optimizers_step(ready):
    models = {"G": linear([2]), "D": linear([3])}
    optimizers = {name: sgd(model, 0.0) for name, model in models.items()}
    with watched(models, save("*", ["param_grad", "output"]), optimizer=list(optimizers.values()), step=False) as seen:
        for z in (1.0, 10.0):
            fake = models["G"](torch.tensor([z]))
            for name, sample in (("D", fake.detach()), ("G", fake)):
                optimizers[name].zero_grad()
                models["D"](sample).backward()
                if ready:
                    seen.session.grads_ready()
                optimizers[name].step()
            seen.session.step()
    rows = seen.rows(kind="param_grad")
    assert list(zip(rows.step, rows.target, rows.norm)) == [(0, "D", 2), (0, "G", 3), (1, "D", 20), (1, "G", 30)]
    assert list(seen.rows(kind="output", step=0).micro) == [0, 1, 2]


def test_an_optimizer_with_a_closure():
    def fit(*specs, factor=1):
        model = linear([5])
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, lr=0.1)

        def closure():
            optimizer.zero_grad()
            loss = model(torch.ones(1)).square().sum()
            (factor * loss).backward()
            return loss

        with watched(model, *specs, optimizer=optimizer) as seen:
            optimizer.step(closure)
        return model.weight.item(), seen

    weight, seen = fit(scale(".", "param_grad", 0.01))
    assert list(seen.trace.norm) == pytest.approx([0.1])
    assert weight == pytest.approx(fit(factor=0.01)[0])


def test_frozen_parameters_are_named():
    model = nn.Sequential(linear([1]).requires_grad_(False), linear([1]))
    with watched(model, save("**", ["param_grad", "param"])) as seen:
        model(torch.ones(1)).backward()
    assert list(seen.rows(kind="param_grad").target) == ["1"]
    assert list(seen.rows(kind="param").target) == ["0", "1"]
    assert seen.reasons() == "0.weight: it is frozen (requires_grad is off)"


@pytest.mark.parametrize("target", ["**", "0.weight"])
def test_parametrized_weights_are_watched_without_being_computed(target):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3, bias=False)))

    plain, model = build(), build()
    plain(torch.ones(3)).sum().backward()
    with watched(
        model, save(target, "param_grad"), {"target": "**", "leaf": True, "type": "Linear", "kind": "output"}
    ) as seen:
        model(torch.ones(3)).sum().backward()
    assert set(zip(seen.trace.target, seen.trace.module)) == {("0", "Linear")}
    torch.testing.assert_close(seen.tensors(), [plain[0].parametrizations.weight.original.grad], rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)  # no extra power iteration


def test_a_lazy_module_attaches_once_it_has_a_shape():
    model = nn.LazyLinear(2)
    with watched(model, {"target": ".", "type": "Linear", "kind": ["param", "param_grad", "output"]}) as seen:
        seen.session.step()
        model(torch.ones(3)).sum().backward()
    assert list(zip(seen.trace.step, seen.trace["shape"])) == [(1, shape) for shape in ("2", "2x3", "2", "2x3", "2")]


@pytest.mark.parametrize("ready", [False, True])
def test_an_optimizer_that_attach_was_not_given_is_found(ready):
    model, other = linear([5]), linear([1])
    optimizer = sgd(model)
    with watched(model, scale(".", "param_grad", 0.5), save(".", ["param", "update"]), step=False) as seen:
        for _ in range(2):
            model(torch.tensor([4.0])).backward()
            if ready:
                seen.session.grads_ready()
            sgd(other).step()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            seen.session.step()
    assert seen.trace.groupby("kind")["mean"].apply(list).to_dict() == {
        "param": [5, 3],
        "param_grad": [2, 2],
        "update": [-2, -2],
    }
    assert model.weight.item() == 1


def test_a_gan_that_steps_the_generator_first():
    models = {"G": linear([1]), "D": linear([1])}
    generator, critic = sgd(models["G"], 0.0), sgd(models["D"])
    specs = [save("*", "param_grad"), {"target": "D", "kind": "param_grad", "action": "zero"}]
    with watched(models, *specs, optimizer=[generator, critic], step=False) as seen:
        for _ in range(2):
            for optimizer in (generator, critic):
                optimizer.zero_grad()
                models["D"](
                    models["G"](torch.tensor([5.0])) if optimizer is generator else torch.tensor([2.0])
                ).backward()
                seen.session.grads_ready()
                optimizer.step()
            seen.session.step()
    assert list(zip(seen.trace.target, seen.trace.norm)) == [("G", 5), ("D", 2), ("D", 0)] * 2
    assert models["D"].weight.item() == 1


def test_a_backward_pass_after_grads_ready_still_gives_the_whole_gradient():
    model = linear([1])
    optimizer = sgd(model)
    with watched(model, save(".", "param_grad"), optimizer=optimizer) as seen:
        for x in (3.0, 4.0):
            model(torch.tensor([x])).backward()
            seen.session.grads_ready()
        optimizer.step()
    assert seen.values() == [[[7]]]


def test_a_step_whose_update_the_loop_skips_is_recorded():
    model = linear([1])
    with watched(model, save(".", "param_grad"), optimizer=sgd(model)) as seen:
        model(torch.tensor([float("nan")])).backward()
    assert list(seen.trace.nan_count) == [1]
    assert "never stepped" in seen.reasons()


def test_a_disabled_scaler_is_no_scaler():
    model = linear([1])
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=False)
    with watched(model, save(".", ["grad_output", "param_grad"]), optimizer=optimizer, scaler=scaler) as seen:
        scaler.scale(model(torch.tensor([3.0]))).backward()
        scaler.step(optimizer)
    assert list(seen.trace.norm) == [1, 3]


def test_a_weight_that_is_pruned_in_mid_session_is_followed():
    from torch.nn.utils import prune

    model = linear([1, 5])
    with watched(model, save(".", "param_grad")) as seen:
        prune.l1_unstructured(model, "weight", 1)
        model(torch.tensor([2.0, 3.0])).backward()
    assert seen.values() == [[[0, 3]]]


def test_a_step_with_a_backward_pass_is_training_whichever_modules_were_called():
    model = nn.Sequential(linear([1]))
    with watched(model, save("**", "param_grad", phase="train")) as seen:
        model[0](torch.ones(1)).backward()
        with torch.no_grad():
            model(torch.ones(1))
    assert list(seen.trace.phase) == ["train"]


def _replace_weight(model, optimizer):
    model[0].weight = nn.Parameter(torch.randn(40, 6))
    optimizer.param_groups[0]["params"][0] = model[0].weight


def _grow(model, optimizer):
    model[0].weight.data, model[0].bias.data = torch.randn(50, 6), torch.randn(50)
    model[1].weight.data = torch.randn(2, 50)


def _transpose(model, optimizer):
    model[0].weight.data = model[0].weight.data.T.contiguous().T


MID_RUN_CHANGES = {
    "dtype": lambda model, optimizer: model.double(),
    "frozen": lambda model, optimizer: model[0].requires_grad_(False),
    "replaced": _replace_weight,
    "replaced behind the optimizer": lambda model, _: setattr(model[1], "bias", nn.Parameter(torch.ones(2))),
    "reordered": lambda model, optimizer: optimizer.param_groups[0]["params"].reverse(),
    "shape": _grow,
    "strides": _transpose,
}


@pytest.mark.parametrize("change", MID_RUN_CHANGES)
def test_gradients_stay_true_when_the_parameters_change_in_mid_run(change):
    """Which parameters are due, and their shapes, are kept from step to step."""
    model = nn.Sequential(nn.Linear(6, 40), nn.Linear(40, 2))
    optimizer, expected, totals = torch.optim.SGD(model.parameters(), 0.01), [], []
    specs = {"target": "*", "kind": "param_grad"}, {"kind": "grad_norm"}
    with watched(model, *specs, optimizer=optimizer, step=False) as seen:
        for step in range(5):
            model.zero_grad()
            if step == 2:
                MID_RUN_CHANGES[change](model, optimizer)
            model(torch.randn(3, 6, dtype=model[0].weight.dtype)).square().sum().backward()
            held = set(optimizer.param_groups[0]["params"])
            found = {name: p.grad for name, p in model.named_parameters() if p in held and p.grad is not None}
            for name, gradient in found.items():
                form = "x".join(map(str, gradient.shape)), str(gradient.dtype)[6:]
                expected.append((step, name, *form, pytest.approx(gradient.double().norm().item(), rel=1e-9)))
            totals.append(torch.cat([each.double().flatten() for each in found.values()]).norm().item())
            optimizer.step()
            seen.session.step()
    rows = seen.trace
    assert list(zip(rows.step, rows.target + "." + rows.slot, rows["shape"], rows.dtype, rows.norm)) == expected
    assert list(runner.load_metrics(seen.path).grad_norm) == pytest.approx(totals, rel=1e-9)


def test_a_lazy_layer_that_is_first_called_late_gets_its_rows():
    model = Net(lambda self, x, late: self.b(self.a(x)) if late else self.a(x), a=nn.Linear(3, 3), b=nn.LazyLinear(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watched(model, {"target": "*", "kind": "param_grad"}, optimizer=optimizer, step=False) as seen:
        for step in range(4):
            optimizer.zero_grad()
            model(torch.ones(3), step > 1).sum().backward()
            optimizer.step()
            seen.session.step()
    assert list(seen.rows(target="b", slot="bias")[["step", "mean"]].itertuples(index=False)) == [(2, 1), (3, 1)]


def test_a_replaced_layer_is_freed_while_no_parameter_is_due():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer, old = sgd(model, 0.01), weakref.ref(model[1].weight)
    specs = {"target": "*", "kind": "output"}, {"target": "*", "kind": "param_grad", "at": [0]}
    with watched(model, *specs, optimizer=optimizer, step=False) as seen:
        for step in range(3):
            if step == 1:
                model[1] = nn.Linear(2, 2)
                optimizer.param_groups[0]["params"] = list(model.parameters())
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            seen.session.step()
        gc.collect()
        assert old() is None
