# @package _global_
# python -m runner experiment=relu_hooks
# All four tensors of one ReLU.
defaults:
  - override /hooks: none
  - override /model: relu

mode: backward
dataset:
  inputs: [[-1, 1]]
hooks:
  relu: {target: ".", kind: [input, output, grad_output, grad_input], action: save}
