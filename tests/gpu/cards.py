"""What only some GPUs can do."""

import pytest
import torch


def skip_unless_experts_are_grouped():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has a grouped matmul only for Hopper and Blackwell data-centre GPUs.")
