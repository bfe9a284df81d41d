# python -m runner -m hydra/launcher=slurm hydra.launcher.partition=gpu seed=0,1,2     (needs the `slurm` extra)
defaults:
  - submitit_slurm

timeout_min: 240
cpus_per_task: 4
mem_gb: 16
gpus_per_node: 1 # submitit hides the GPUs unless this is set; null for a CPU partition
signal_delay_s: 120 # time to finish the step and write a checkpoint
max_num_timeout: 20 # how often a job that ran out of time is requeued, to resume
