"""Sets PyTorch up for the mock card. Python imports this on start, so child processes are set up too."""

import os

import torch

if os.environ["MOCK_GPU_VALUES"] == "1":
    from tests.mock_gpu import values

    values.turn_on()
else:  # cuDNN is not mocked
    torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
