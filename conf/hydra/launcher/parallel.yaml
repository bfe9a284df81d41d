# python -m runner -m hydra/launcher=parallel seed=0,1,2,3     (needs the `joblib` extra)
defaults:
  - joblib

n_jobs: 2 # workers; the machine's threads are divided among them
batch_size: 1
