# What every leaf module returns, in training and in evaluation.
activations: {target: "**", leaf: true, kind: output, action: log}
