# @package _global_
# python -m runner experiment=retain_grad
# z = x + y and o = w . z. PyTorch keeps no gradient for z or o; a hook sees both.
defaults:
  - override /hooks: none
  - override /model: add_then_dot

mode: backward
dataset:
  inputs: [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3]] # x, y, w
hooks:
  z: {target: ".", op: add, kind: [output, grad_output], action: save}
  o: {target: ".", kind: [output, grad_output], action: save}
  x_y_w: {target: ".", kind: grad_input, action: save}
