# @package _global_
# python -m runner experiment=dead_logits
# A ReLU on the logits kills whole classes. Then run: python -m runner diagnose outputs/latest --try
defaults:
  - override /hooks: health
  - override /model: convnet

model: {relu_logits: true}
trainer: {epochs: 10}
