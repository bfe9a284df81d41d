_target_: runner.models.convnet.ConvNet
input_shape: auto # from the dataset
num_classes: auto
relu_logits: false
