# loss=custom loss._target_=my.loss: a function of (output, label), or a class to build.
name: custom
_target_: ???
