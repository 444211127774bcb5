"""Triton kernels and their launchers. Every module here imports Triton, so import them only to run one.

A launcher describes a `KernelLaunch` and hands it to a runner, which is its first argument. So one launcher
and one source serve `launch.run_on_gpu`, `interpreter.interpret`, `interpreter.Traffic` and `aot.Compiler`.
"""
