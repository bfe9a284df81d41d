# @package _global_
# python -m runner experiment=scale_grad
# z = x + y and o = w . z. Doubling z's gradient doubles those of x and y, and not that of w.
defaults:
  - override /hooks: none
  - override /model: add_then_dot

mode: backward
dataset:
  inputs: [[0, 1, 2, 3], [4, 5, 6, 7], [1, 2, 3, 4]] # x, y, w
hooks:
  double_z: {target: ".", op: add, kind: grad_output, action: scale, factor: 2}
  x_y_w: {target: ".", kind: grad_input, action: save}
