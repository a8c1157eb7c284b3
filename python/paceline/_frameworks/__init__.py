"""One interface to PyTorch and PaddlePaddle, so that the layers above import neither."""
