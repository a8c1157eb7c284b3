"""The "paceline" backend of torch.distributed.

This file imports nothing, because PyTorch loads `rendezvous` in the middle of `import torch`.
"""
