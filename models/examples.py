"""Models small enough to differentiate by hand."""

import torch
from torch import Tensor, nn


class WeightedSum(nn.Module):
    """a + b hands the same gradient tensor to both terms, which a hook that works in place would corrupt."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        a = 2 * x
        b = 3 * y
        return a + b


class AddThenDot(nn.Module):
    def forward(self, x: Tensor, y: Tensor, w: Tensor) -> Tensor:
        z = x + y
        return w.dot(z)


class GivenWeights(nn.Module):
    """Two linear layers around a ReLU, with the weights written out in the config."""

    def __init__(
        self, weight1: list[list[float]], bias1: list[float], weight2: list[list[float]], bias2: list[float]
    ) -> None:
        super().__init__()
        self.fc1 = _linear(weight1, bias1)
        self.relu1 = nn.ReLU()
        self.fc2 = _linear(weight2, bias2)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.fc2(self.relu1(self.fc1(x)))
        return output


def _linear(weight: list[list[float]], bias: list[float]) -> nn.Linear:
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer
