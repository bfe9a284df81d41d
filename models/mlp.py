"""Fully connected networks."""

import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "gelu": nn.GELU, "leaky_relu": nn.LeakyReLU}


class MLP(nn.Module):
    """Returns log-probabilities; or, for regression, the last layer's output as it is."""

    def __init__(self, in_features: int = 784, num_classes: int = 10, log_probs: bool = True) -> None:
        super().__init__()
        self.layer1 = nn.Linear(in_features, 512)
        self.layer2 = nn.Linear(512, 128)
        self.out_layer = nn.Linear(128, num_classes)
        self.log_probs = log_probs

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.layer1(x.flatten(1)))
        x = self.out_layer(F.relu(self.layer2(x)))
        return F.log_softmax(x, dim=1) if self.log_probs else x


class DeepMLP(nn.Module):
    """`depth` equal layers with zero biases: the network on which initialisation is studied."""

    def __init__(
        self, in_features: int = 784, num_classes: int = 10, depth: int = 8, width: int = 128, activation: str = "relu"
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation '{activation}' is none of {', '.join(ACTIVATIONS)}")
        linears = [nn.Linear(width if index else in_features, width) for index in range(depth)]
        for linear in linears:
            nn.init.zeros_(linear.bias)
        self.layers = nn.ModuleList(linears)
        self.activations = nn.ModuleList(ACTIVATIONS[activation]() for _ in linears)
        self.out_layer = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for layer, activation in zip(self.layers, self.activations):
            x = activation(layer(x))
        logits: Tensor = self.out_layer(x)
        return logits


class IrisNet(nn.Module):
    """One ReLU module, called twice: its rows differ in the `call` column."""

    def __init__(self, in_features: int = 4) -> None:
        super().__init__()
        self.fc1 = nn.Linear(in_features, 10)
        self.relu = nn.ReLU()
        self.fc2 = nn.Linear(10, 20)
        self.fc3 = nn.Linear(20, 5)
        self.fc4 = nn.Linear(5, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.fc1(x))
        output: Tensor = self.fc4(self.relu(self.fc3(self.fc2(x))))
        return output
