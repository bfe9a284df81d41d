"""The loss and accuracy of a script that tells us nothing. A figure is the script's own, or it is left out.

call, calls  each call of a model, with the losses that were computed on it, and whether training used it
tallies      one loss call as sums
objective    what the training loss is made of, so that an evaluation's can be recognised
trained      what the first passes of training show of each model
returned     hears the losses that a model or a function returns
samples      which samples training has seen
loaders      which loaders and data sets training has drawn from
witness      whether the model has other weights than training has left
places       where in the script an evaluation runs
evaluating   adds up the calls of one model on one data set
choosing     which of those is the trained model on held-out data
observer     puts them together, and tells the training from a later, smaller optimisation
"""
