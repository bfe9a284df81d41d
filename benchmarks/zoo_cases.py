"""The zoo: trainings with one planted fault each, and healthy ones that come close to tripping a rule."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import runner
from benchmarks import zoo_training as parts
from benchmarks.zoo_training import Apply, ConvNet, Recurrent, Training, adam, mlp, sgd

Train = Callable[[Path, int], None]


@dataclasses.dataclass(frozen=True)
class Fault:
    rule: str
    layers: tuple[str, ...]  # any of these is the right one; none if the fault lies in no layer
    train: Train


def built_in(overrides: str) -> Train:
    def train(path: Path, seed: int) -> None:
        runner.run([*overrides.split(), "hooks=health", "device=cpu", f"seed={seed}", f"hydra.run.dir={path}"])

    return train


def with_module(model: Any, after: str, module: nn.Module) -> nn.Module:
    """The Sequential with one more module, named `extra`."""
    longer = nn.Sequential()
    for name, child in model.named_children():
        longer.add_module(name, child)
        if name == after:
            longer.add_module("extra", module)
    return longer


def scale_weights(factor: float) -> Callable[[Any], object]:
    return lambda model: [p.mul_(factor) for p in model.parameters() if p.dim() > 1]


def all_but(prefix: str) -> Callable[[Any], torch.optim.Optimizer]:
    return lambda model: torch.optim.Adam([p for n, p in model.named_parameters() if not n.startswith(prefix)], 3e-3)


def own_rate(prefix: str, lr: float) -> Callable[[Any], torch.optim.Optimizer]:
    def build(model: Any) -> torch.optim.Optimizer:
        optimizer = all_but(prefix)(model)
        optimizer.add_param_group({"params": list(model.get_submodule(prefix).parameters()), "lr": lr})
        return optimizer

    return build


def pretrain_and_freeze(model: Any) -> None:
    x, y, _, _ = parts.digits()
    optimizer = adam()(model)
    with torch.enable_grad():
        for chosen in torch.randint(len(x), (100, 32)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[chosen]), y[chosen]).backward()
            optimizer.step()
    model.zero_grad()
    model.conv1.requires_grad_(False)
    model.conv2.requires_grad_(False)
    model.head.reset_parameters()


def sparse() -> nn.Module:
    """Every unit fires for about one sample in twenty, so most are silent in any one small batch."""
    return with_module(
        mlp(1, width=256), "fc0", nn.Sequential(nn.BatchNorm1d(256, affine=False), Apply(lambda x: x - 1.6))
    )


def warm_cosine(step: int) -> float:
    return step / 30 if step < 30 else (1 + math.cos(math.pi * (step - 30) / 120)) / 2


FAULTS = {
    "relu_on_logits": Fault("dead_units", ("fc2",), built_in("experiment=dead_logits trainer.epochs=5")),
    "relu_module_on_logits": Fault(
        "dead_units",
        ("extra",),
        Training(lambda: with_module(mlp(), "head", nn.ReLU()), prepare=lambda m: m.head.bias[:2].fill_(-1)),
    ),
    "negative_bias": Fault("dead_units", ("act1",), Training(lambda: mlp(3), prepare=lambda m: m.fc1.bias.fill_(-5))),
    "most_channels_dead": Fault(
        "dead_units", ("conv2",), Training(ConvNet, prepare=lambda m: m.conv2.bias[:13].fill_(-10))
    ),
    "deep_sigmoid": Fault("vanishing_gradient", ("fc0",), Training(lambda: mlp(8, nn.Sigmoid), sgd())),
    "deep_relu_xavier": Fault("vanishing_gradient", ("layers.0",), built_in("experiment=he2015")),
    "faint_link": Fault("vanishing_gradient", ("conv2",), Training(lambda: ConvNet(lambda x: x * 1e-5), sgd())),
    "large_weights": Fault(
        "exploding_gradient", ("fc0",), Training(lambda: mlp(10), adam(1e-4), prepare=scale_weights(6))
    ),
    "diverging_regression": Fault(
        "exploding_gradient", (), Training(lambda: mlp(2, nn.Identity, outputs=1), sgd(0.5), parts.regression, steps=30)
    ),
    "saturated_tanh": Fault(
        "saturated_units", ("act1",), Training(lambda: mlp(3, nn.Tanh), prepare=lambda m: m.fc1.weight.mul_(40))
    ),
    "saturated_sigmoid": Fault(
        "saturated_units", ("act0",), Training(lambda: mlp(2, nn.Sigmoid), prepare=lambda m: m.fc0.bias.fill_(8))
    ),
    "saturated_rnn": Fault(
        "saturated_units", ("rnn",), Training(lambda: Recurrent(nn.RNN), prepare=lambda m: m.rnn.weight_ih_l0.mul_(40))
    ),
    "detached": Fault("no_gradient", ("conv2",), Training(lambda: ConvNet(torch.Tensor.detach))),
    "rounded": Fault("no_gradient", ("fc0",), Training(lambda: with_module(mlp(), "act0", Apply(torch.round)))),
    "left_out_of_optimizer": Fault("not_updated", ("conv2",), Training(ConvNet, all_but("conv2"))),
    "group_with_rate_zero": Fault("not_updated", ("fc1",), Training(mlp, own_rate("fc1", 0))),
    "rate_too_high": Fault("update_ratio", (), Training(ConvNet, adam(0.5))),
    "rate_too_low": Fault("update_ratio", (), Training(mlp, sgd(1e-6, 0))),
    "group_with_tiny_rate": Fault("update_ratio", ("fc1",), Training(mlp, own_rate("fc1", 1e-7))),
    "raw_pixels": Fault("input_scale", ("conv1",), Training(ConvNet, data=lambda: parts.rescaled(96, 78))),
    "tiny_inputs": Fault("input_scale", ("fc0",), Training(mlp, sgd(), lambda: parts.rescaled(1e-3))),
    "log_of_negative": Fault("nonfinite", ("extra",), Training(lambda: with_module(mlp(), "fc1", Apply(torch.log)))),
    "root_of_zero": Fault(
        "nonfinite", ("fc0",), Training(lambda: with_module(mlp(), "fc0", Apply(lambda x: (x * (x > 0)).sqrt())))
    ),
    "nan_in_a_batch": Fault("nonfinite", (".",), Training(batch=lambda step, x: x * math.nan if step == 83 else x)),
    "corrupt_batch": Fault("loss_spike", (), Training(batch=lambda step, x: -3 * x if step == 101 else x)),
    "rate_jumps": Fault("loss_spike", (), Training(mlp, sgd(), rate=lambda step: 60 if 100 <= step < 103 else 1)),
    "labels_shuffled": Fault("loss_stalled", (), Training(mlp, sgd(0.02), lambda: parts.shuffled_labels(1437, 1))),
    "few_noisy_labels": Fault("overfit", (), Training(data=lambda: parts.shuffled_labels(100, 0.4), steps=300)),
}

HEALTHY: dict[str, Train] = {
    "mlp_adam": Training(),
    "mlp_sgd": Training(mlp, sgd(0.1, 0)),
    "mlp_tanh": Training(lambda: mlp(3, nn.Tanh)),
    "mlp_five_steps": Training(steps=5),
    "mlp_converged": Training(mlp, sgd(), steps=1200, batch_size=64),
    "mlp_batch_of_two": Training(mlp, adam(1e-3), steps=800, batch_size=2),
    "mlp_zero_head": Training(prepare=lambda m: m.head.weight.zero_(), rate=warm_cosine),
    "mlp_sparse_relu": Training(sparse, batch_size=8),
    "mlp_float16": Training(half=True),
    "regression": Training(lambda: mlp(outputs=1), data=parts.regression, batch_size=8, steps=300),
    "convnet_adam": Training(ConvNet),
    "convnet_sgd": Training(ConvNet, sgd()),
    "fine_tuning": Training(ConvNet, adam(1e-3), prepare=pretrain_and_freeze),
    "resnet_sgd": Training(parts.resnet, sgd(), rate=warm_cosine),
    "transformer": Training(parts.Transformer, data=parts.tokens, rate=warm_cosine, batch_size=16),
    "lstm": Training(Recurrent, adam(1e-2)),
    "built_in_convnet": built_in("model=convnet trainer.epochs=5"),
    "built_in_deep_mlp": built_in("model=deep_mlp model.width=64 init=kaiming trainer.epochs=5"),
    "built_in_transformer": built_in(
        "model=transformer model.depth=2 model.width=32 dataset.length=16 dataset.vocab_size=32 trainer.batch_size=16 "
        "trainer.steps=100 optimizer=adamw optimizer.lr=3e-3 scheduler=cosine scheduler.warmup=10"
    ),
    "deep_relu_kaiming": built_in("experiment=he2015 init=kaiming"),
}
