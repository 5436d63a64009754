"""Making a GPU repeat its bits, which an exact resume needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

from treadle.errors import TreadleError

_NO_KERNEL = " does not have a deterministic implementation"  # in torch's error, after the operation's name


@contextmanager
def deterministic(wanted: bool | None, device: torch.device) -> Iterator[None]:
    """Allow only deterministic kernels inside the block. By default that holds everywhere but on a CPU.

    This also stops Inductor from choosing by the clock between kernels that round differently.
    """
    if wanted is None:
        wanted = device.type != "cpu"
    if not wanted:
        yield
        return

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it first runs
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    timed = torch.backends.cudnn.benchmark
    # MPS has no deterministic kernel for an embedding's gradient, so there torch warns and goes on.
    torch.use_deterministic_algorithms(True, warn_only=device.type == "mps")
    _fill_new_tensors(False)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(_NO_KERNEL)
        if not found:
            raise
        raise TreadleError(
            f"The model uses {operation}, for which torch has no deterministic kernel on this device. Pass "
            "--deterministic false to train it. A resumed run then differs by rounding from one that was left alone."
        ) from None
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        _fill_new_tensors(filled)
        torch.backends.cudnn.benchmark = timed


def _fill_new_tensors(on: bool) -> None:
    """In its deterministic mode, torch would otherwise write every new tensor once more before it is used."""
    torch.utils.deterministic.fill_uninitialized_memory = on  # type: ignore[attr-defined]
