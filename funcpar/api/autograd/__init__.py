"""Ties a sharded call into autograd and `torch.func`."""
