name: kaiming
gain: 1.0 # multiplies the weights
