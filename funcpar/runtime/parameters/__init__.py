"""Turns a module's parameters into DTensors, and keeps optimizers and state dicts working on them."""
