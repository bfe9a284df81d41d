name: none
warmup: 0 # steps
