# Whatever the model's constructor does.
name: default
