# Undoes the optimizer's step, momentum and weight decay included. Gradients still flow.
#   hooks=freeze hooks.freeze.target=conv1
freeze: {target: "**", kind: update, action: zero}
