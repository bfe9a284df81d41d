# The gradients of every module that owns parameters.
backward_norms: {target: "**", has_params: true, kind: [grad_output, param_grad], action: log}
