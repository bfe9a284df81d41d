# From the full rate down to zero at the last step.
name: cosine
warmup: 0 # steps
