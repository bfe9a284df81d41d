"""Small networks, data and a plain training loop for the zoo: what a user would bring to `runner.attach`."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import runner

Data = tuple[Tensor, Tensor, Tensor, Tensor]  # inputs and labels for training, then for testing


@functools.cache
def digits(samples: int = 1437) -> Data:
    """8x8 images, standardised."""
    bundled = load_digits()
    order = torch.randperm(len(bundled.target), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(bundled.images, dtype=torch.float32)[order, None], torch.tensor(bundled.target)[order]
    x = (x - x.mean()) / x.std()
    return x[360:][:samples], y[360:][:samples], x[:360], y[:360]


def shuffled_labels(samples: int, share: float) -> Data:
    x, y, *test = digits(samples)
    return x, torch.where(torch.rand(len(y)) < share, torch.randint(10, y.shape), y), test[0], test[1]


def rescaled(factor: float, offset: float = 0) -> Data:
    x, y, test_x, test_y = digits()
    return x * factor + offset, y, test_x * factor + offset, test_y


def tokens() -> Data:
    """Each token's successor is 3t + 1 modulo 32, nine times in ten."""
    ids = torch.randint(32, (2304, 13))
    for position in range(1, 13):
        ids[:, position] = torch.where(torch.rand(2304) < 0.9, (3 * ids[:, position - 1] + 1) % 32, ids[:, position])
    return ids[256:, :-1], ids[256:, 1:], ids[:256, :-1], ids[:256, 1:]


def regression() -> Data:
    x = torch.randn(2304, 64)
    y = 3 * x[:, :1].sin() + x[:, 1:2] + 0.3 * torch.randn(2304, 1)
    return x[256:], y[256:], x[:256], y[:256]


def mlp(depth: int = 2, activation: Callable[[], nn.Module] = nn.ReLU, width: int = 64, outputs: int = 10) -> Any:
    """Its modules are fc0, act0, fc1, ... and head."""
    model = nn.Sequential()
    model.add_module("flatten", nn.Flatten())
    for index in range(depth):
        model.add_module(f"fc{index}", nn.Linear(width if index else 64, width))
        model.add_module(f"act{index}", activation())
    model.add_module("head", nn.Linear(width, outputs))
    return model


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class ConvNet(nn.Module):
    """With functional, in-place ReLUs."""

    def __init__(self, between: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 16, 3, padding=1)
        self.fc, self.head = nn.Linear(256, 32), nn.Linear(32, 10)
        self.between = between

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv2(self.conv1(x).relu_()).relu_(), 2)
        result: Tensor = self.head(F.relu(self.fc(self.between(x.flatten(1))), inplace=True))
        return result


class Residual(nn.Module):
    """Biases in front of BatchNorm, and a last gain of zero: both have gradients that look broken."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(12, 12, 3, padding=1), nn.Conv2d(12, 12, 3, padding=1)
        self.norm1, self.norm2, self.relu = nn.BatchNorm2d(12), nn.BatchNorm2d(12), nn.ReLU(inplace=True)
        nn.init.zeros_(self.norm2.weight)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.relu(x + self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))
        return result


def resnet() -> nn.Module:
    stem = [nn.Conv2d(1, 12, 3, stride=2, padding=1), nn.BatchNorm2d(12), nn.ReLU()]
    return nn.Sequential(*stem, Residual(), Residual(), Residual(), nn.Flatten(), nn.Linear(192, 10))


class Transformer(nn.Module):
    """PyTorch's own layers, behind small embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(32, 32), nn.Parameter(torch.zeros(12, 32))
        nn.init.normal_(self.embed.weight, std=0.02)
        layer = functools.partial(nn.TransformerEncoderLayer, 32, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.blocks, self.norm, self.head = nn.ModuleList([layer(), layer()]), nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.positions
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(12), is_causal=True)
        result: Tensor = self.head(self.norm(x))
        return result


class Recurrent(nn.Module):
    """Reads an image row by row."""

    def __init__(self, kind: type[nn.Module] = nn.LSTM) -> None:
        super().__init__()
        self.rnn, self.head = kind(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.head(self.rnn(x[:, 0])[0][:, -1])
        return result


def adam(lr: float = 3e-3, **options: Any) -> Callable[[Any], torch.optim.Optimizer]:
    return lambda model: torch.optim.Adam(model.parameters(), lr, **options)


def sgd(lr: float = 0.05, momentum: float = 0.9) -> Callable[[Any], torch.optim.Optimizer]:
    return lambda model: torch.optim.SGD(model.parameters(), lr, momentum)


@dataclasses.dataclass(frozen=True)
class Training:
    model: Callable[[], nn.Module] = mlp
    optimizer: Callable[[Any], torch.optim.Optimizer] = dataclasses.field(default_factory=adam)
    data: Callable[[], Data] = digits
    prepare: Callable[[Any], object] = lambda model: None  # changes the fresh model
    batch: Callable[[int, Tensor], Tensor] = lambda step, x: x  # changes a step's inputs
    rate: Callable[[int], float] = lambda step: 1.0  # multiplies the learning rate
    steps: int = 150
    batch_size: int = 32
    half: bool = False

    def __call__(self, path: Path, seed: int) -> None:
        torch.manual_seed(seed)
        model, (x, y, test_x, test_y) = self.model(), self.data()
        with torch.no_grad():
            self.prepare(model)
        optimizer = self.optimizer(model)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self.rate)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=20, enabled=self.half)
        with runner.attach(model, "health", path, optimizer=optimizer, scaler=scaler if self.half else None) as session:
            for step in range(self.steps):
                chosen = torch.randint(len(x), (self.batch_size,))
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16, enabled=self.half):
                    metrics = {"loss": _loss(model(self.batch(step, x[chosen])), y[chosen])}
                scaler.scale(metrics["loss"]).backward()
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                if (step + 1) % max(self.steps // 10, 1) == 0:
                    with torch.no_grad():
                        metrics["val_loss"] = _loss(model.eval()(test_x), test_y)
                    model.train()
                session.step(metrics)


def _loss(output: Tensor, label: Tensor) -> Tensor:
    if label.is_floating_point():
        return F.mse_loss(output, label)
    return F.cross_entropy(output.flatten(0, -2), label.flatten())
