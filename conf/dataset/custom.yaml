# dataset=custom dataset.train._target_=my.Data +dataset.train.size=100
name: custom
train:
  _target_: ???
test:
  _target_: null
