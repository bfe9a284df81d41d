# @package _global_
# python -m runner experiment=he2015
# He et al. (2015): with Xavier's weights each ReLU layer halves the gradient's variance. Compare init=kaiming.
defaults:
  - override /dataset: synthetic
  - override /init: xavier
  - override /hooks: none
  - override /model: deep_mlp

mode: backward
model: {depth: 30, width: 256, activation: relu}
dataset: {shape: [256], signal: 0}
trainer: {batch_size: 256}
hooks:
  layers: {target: "layers.*", kind: [output, grad_output], action: log}
