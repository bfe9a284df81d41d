# The gradient of every parameter.
param_grads: {target: "**", kind: param_grad, action: log}
