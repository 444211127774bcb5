"""Ties a call that has run into autograd, so that its results behave as the plain function's would."""
