# Gradient reversal (Ganin and Lempitsky, 2015): the target, and all before it, climb the loss.
#   hooks=reverse hooks.reverse.target=features
# For an adversarial head that itself keeps learning, target the head and set hooks.reverse.kind=grad_input.
reverse: {target: ".", kind: grad_output, action: scale, factor: -1}
