"""The small convolutional network of the classic MNIST tutorials."""

import torch.nn.functional as F
from torch import Tensor, nn


class ConvNet(nn.Module):
    """`relu_logits` adds a ReLU after the last layer, a much-copied mistake that kills whole classes."""

    def __init__(
        self, input_shape: tuple[int, ...] = (1, 28, 28), num_classes: int = 10, relu_logits: bool = False
    ) -> None:
        super().__init__()
        if len(input_shape) != 3 or min(input_shape[1:]) < 16:
            raise ValueError(f"it needs images of at least 16x16 pixels, not samples of shape {list(input_shape)}")
        height, width = (((side - 4) // 2 - 4) // 2 for side in input_shape[1:])
        self.conv1 = nn.Conv2d(input_shape[0], 10, kernel_size=5)
        self.pool1 = nn.MaxPool2d(2)
        self.conv2 = nn.Conv2d(10, 20, kernel_size=5)
        self.pool2 = nn.MaxPool2d(2)
        self.fc1 = nn.Linear(20 * height * width, 50)
        self.fc2 = nn.Linear(50, num_classes)
        self.relu_logits = relu_logits

    def forward(self, images: Tensor) -> Tensor:
        x = self.pool1(F.relu(self.conv1(images)))
        x = self.pool2(F.relu(self.conv2(x)))
        logits: Tensor = self.fc2(F.relu(self.fc1(x.flatten(1))))
        return F.relu(logits) if self.relu_logits else logits
