# Clips each parameter's gradient by its own norm. trainer.clip_norm clips all of them together.
clip: {target: "**", kind: param_grad, action: clip, max_norm: 1.0}
