"""torchvision's ResNet-18, for any number of input channels."""

import torchvision
from torch import nn


def resnet18(in_channels: int = 3, num_classes: int = 10) -> nn.Module:
    model = torchvision.models.resnet18(num_classes=num_classes)
    if in_channels != 3:
        model.conv1 = nn.Conv2d(in_channels, 64, kernel_size=7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    built: nn.Module = model
    return built
