# @package _global_
# python -m runner experiment=shared_gradient
# loss = sum(2x + 3y). Doubling the gradient of 2x gives x a gradient of 4, and must leave y's at 3.
defaults:
  - override /hooks: none
  - override /model: weighted_sum

mode: backward
dataset:
  inputs: [{randn: [5, 5]}, {randn: [5, 5]}]
hooks:
  double_a: {target: ".", op: mul, call: 0, kind: grad_output, action: scale, factor: 2}
  x_and_y: {target: ".", kind: grad_input, action: save}
