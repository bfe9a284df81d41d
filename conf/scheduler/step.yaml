# Multiplies the rate by gamma every step_size steps.
name: step
warmup: 0 # steps
step_size: 100
gamma: 0.1
