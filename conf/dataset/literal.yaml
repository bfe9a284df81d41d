# Values written in the config. The first dimension counts samples.
name: literal
inputs: ??? # one entry for each argument of the model: nested lists, or {randn: [5, 5]}
labels: null
classes: null # where the labels do not show how many there are
