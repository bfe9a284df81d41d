# Follows the model and the labels.
name: auto
