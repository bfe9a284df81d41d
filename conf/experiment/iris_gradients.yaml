# @package _global_
# python -m runner experiment=iris_gradients
# Train on Iris, then look at the weight gradients of one sample.
defaults:
  - override /hooks: none
  - override /model: iris_net

seed: 123
trainer: {steps: 200, batch_size: 100}
probe: {samples: [0]}
hooks:
  weights: {target: "fc*.weight", kind: param_grad, action: save, start: "${trainer.steps}"}
