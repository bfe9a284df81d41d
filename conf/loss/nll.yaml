name: nll
