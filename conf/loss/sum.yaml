# The sum of the output. It needs no labels.
name: sum
