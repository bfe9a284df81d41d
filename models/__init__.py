"""Plain `nn.Module`s that know nothing of hooks. The files of conf/model/ name them."""
