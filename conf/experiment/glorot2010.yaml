# @package _global_
# python -m runner experiment=glorot2010
# Glorot and Bengio (2010): the gradient fades through tanh layers. Compare init=xavier.
defaults:
  - override /dataset: synthetic
  - override /hooks: none
  - override /model: deep_mlp

mode: backward
model: {depth: 5, width: 1000, activation: tanh}
dataset: {shape: [1000], signal: 0}
trainer: {batch_size: 256}
hooks:
  layers: {target: "layers.*", kind: [output, grad_output], action: log}
