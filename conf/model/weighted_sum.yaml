defaults:
  - override /dataset@_global_.dataset: literal

_target_: runner.models.examples.WeightedSum
