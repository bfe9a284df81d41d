# @package _global_
# python -m runner experiment=module_hooks
# Three modules with round weights: follow the values forward and the gradients back.
defaults:
  - override /hooks: none
  - override /model: given_weights

mode: backward
dataset:
  inputs: [[[1, 1, 1]]]
hooks:
  layers: {target: [fc1, relu1, fc2], kind: [output, grad_input], action: save}
