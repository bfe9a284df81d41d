# @package _global_
# python -m runner experiment=conv_hooks
# What goes into and out of two layers of a convnet, in both directions.
defaults:
  - override /dataset: literal
  - override /hooks: none
  - override /model: convnet

mode: backward
model: {relu_logits: true}
dataset:
  inputs: [{randn: [1, 1, 28, 28]}]
  labels: [3]
  classes: 10
hooks:
  activations: {target: conv2, kind: [input, output], action: save}
  gradients: {target: [conv2, fc1], kind: [grad_output, grad_input], action: save}
  weights: {target: conv1.weight, kind: [param, param_grad], action: save}
