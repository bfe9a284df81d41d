_target_: runner.models.mlp.DeepMLP
in_features: auto # from the dataset
num_classes: auto
depth: 8
width: 128
activation: relu
