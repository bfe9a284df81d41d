defaults:
  - override /dataset@_global_.dataset: synthetic

_target_: runner.models.transformer.Transformer
vocab_size: auto # from the dataset
context: auto
depth: 4
width: 256
heads: 4
dropout: 0.0
