# @package _global_
# python -m runner experiment=param_grads
# The shape and gradient of each parameter of an MLP, for one image.
defaults:
  - override /hooks: none
  - override /model: mlp

mode: backward
probe: {samples: [0]}
hooks:
  param_grads: {target: "**", kind: param_grad, action: save}
