# Both directions through every leaf module, and every parameter's gradient, at every training step.
full: {target: "**", leaf: true, kind: [output, grad_output], action: log, phase: train}
full_params: {target: "**", kind: param_grad, action: log, phase: train}
