"""This folder holds every private PyTorch name that funcpar uses, with the reason that no public one serves.

Most modules only read PyTorch's state. Every change to PyTorch itself is a row of the table in `patches.py`.
"""
