# What `diagnose` needs.
health: {target: "**", kind: param_grad, action: log}
