# The model returns its own loss.
name: model
