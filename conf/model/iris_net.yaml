defaults:
  - override /dataset@_global_.dataset: iris
  - override /loss@_global_.loss: mse

_target_: runner.models.mlp.IrisNet
in_features: auto # from the dataset
