"""Making a GPU's results repeat bit for bit, which an exact resume needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

from treadle.errors import TreadleError

_NO_KERNEL = " does not have a deterministic implementation"  # torch's error has this after the operation's name


@contextmanager
def deterministic(wanted: bool | None, device: torch.device) -> Iterator[None]:
    """Allow only deterministic kernels inside the block. If `wanted` is None, do so except on a CPU.

    This also stops Inductor from timing kernels that round differently in order to choose between them.
    """
    if wanted is None:
        wanted = device.type != "cpu"
    if not wanted:
        yield
        return

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it first runs
    was_on = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    was_benchmarking = torch.backends.cudnn.benchmark
    # MPS has no deterministic kernel for an embedding's gradient, so there torch warns and goes on.
    torch.use_deterministic_algorithms(True, warn_only=device.type == "mps")
    _fill_new_tensors(False)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    except RuntimeError as error:
        if _NO_KERNEL not in str(error):
            raise
        operation = str(error).partition(_NO_KERNEL)[0]
        raise TreadleError(
            f"The model uses {operation}, for which torch has no deterministic kernel on this device. Pass "
            "--deterministic false to train it. A resumed run then differs by rounding from one that was left alone."
        ) from None
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_warn_only)
        _fill_new_tensors(was_filling)
        torch.backends.cudnn.benchmark = was_benchmarking


def _fill_new_tensors(on: bool) -> None:
    """Set whether torch's deterministic mode fills each new tensor, which costs one more write of it."""
    torch.utils.deterministic.fill_uninitialized_memory = on  # type: ignore[attr-defined]
