"""`funcpar check` tries this machine's kernels, collectives and sharded steps against eager PyTorch.

The command's own process only supervises. It never touches a GPU, and runs every check in a worker process
that it can replace, so a crash, a hang or a broken CUDA context costs one check and not the run.

Start at `command.py`. `suite.py` chooses the checks, `supervisor.py` runs them, and `report.py` shows them.
"""
