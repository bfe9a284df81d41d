name: bce
