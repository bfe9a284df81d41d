"""The loss and accuracy of a script that tells us nothing. A figure is the script's own, or it is left out.

call, calls  each call of a model, with the losses that were computed on it, and whether training used it
tallies      one loss call as sums
objective    what the training loss is made of, so that an evaluation's can be recognised
samples      which samples training has seen
places       where in the script an evaluation runs
evaluating   adds up the calls of one model on one data set
choosing     which of those is the trained model on held-out data
observer     puts them together, and tells the training from a later, smaller optimisation
"""
