# model=resnet18 dataset=images dataset.path=photos
name: images
path: ??? # a folder for each class, with or without train, val and test above them
val: null # a share of the images, or their number
test: auto # the same; auto is 0.2, unless there is a val or test folder
size: auto # a side, or [height, width]; auto is that of pretrained weights, or 224 for model=torchvision, or 64
channels: 3 # or 1, for grey
mean: null # of pixels from 0 to 1; null is that of pretrained weights, or ImageNet's
std: null
transforms: [] # for training alone, as in [RandomHorizontalFlip, {RandomRotation: {degrees: 10}}]
