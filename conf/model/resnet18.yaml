_target_: runner.models.resnet.resnet18
in_channels: auto # from the dataset
num_classes: auto
