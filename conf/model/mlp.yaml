_target_: runner.models.mlp.MLP
in_features: auto # from the dataset
num_classes: auto
log_probs: auto # with the NLL loss, where the task is classification
