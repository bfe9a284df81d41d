defaults:
  - override /dataset@_global_.dataset: literal

_target_: torch.nn.ReLU
inplace: false
