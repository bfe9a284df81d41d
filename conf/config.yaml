# Every key, with its default. docs/configuration.md explains them.
defaults:
  - _self_
  - dataset: digits
  - loss: auto
  - optimizer: adam
  - scheduler: none
  - init: default
  - hooks: backward_norms
  - model: convnet # after the others, so that a model can bring its own dataset and loss
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

mode: train
device: auto
seed: 0
weights: null
hooks_file: null
objective: null

probe:
  samples: null

trainer:
  epochs: null # 10, unless steps is set
  steps: null
  batch_size: 64
  accumulate: 1
  clip_norm: null
  precision: fp32
  checkpoint_every: null # in steps; null is once a minute
  save_budget_gb: 10
  stop_on_nonfinite: true
  compile: false
  strategy: single

loader:
  shuffle: true
  drop_last: false

diagnose: {}

hydra:
  output_subdir: null # run.json holds the config
  job:
    name: hookrunner
    chdir: false
  run:
    dir: "" # outputs/<date>/<time>, with a number added if that is taken
  sweep:
    dir: ""
