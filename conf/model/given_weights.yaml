defaults:
  - override /dataset@_global_.dataset: literal

_target_: runner.models.examples.GivenWeights
weight1: [[1, 2, 3], [-4, -5, -6], [7, 8, 9], [-10, -11, -12]]
bias1: [1, 2, 3, 4]
weight2: [[1, 2, 3, 4]]
bias2: [1]
