"""Keeps the traces and the plans of one sharded function, and finds those that hold for a call."""
