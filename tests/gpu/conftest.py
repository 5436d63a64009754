import os
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def cuda(request):
    if not (torch.cuda.is_available() or request.node.get_closest_marker("anywhere")):
        pytest.skip("it needs a CUDA device")
    torch._dynamo.reset()  # tests share a process, and with it the limit on recompiles
    yield
    torch.cuda.empty_cache()


def pytest_runtest_logreport(report):
    """Print a failure at once, since time on a GPU may run out before pytest's summary."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext[-3000:]}", file=sys.__stdout__, flush=True)
