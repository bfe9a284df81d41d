name: xavier
gain: 1.0 # multiplies the weights
