"""Blind mode: the real Dynamo, Inductor, Triton and allocator run, but kernels compute nothing.

This mode shows compile failures, recompiles, limits of shared memory, graph capture, syncs, launches and memory. Since
it has no values, the host is given plausible ones, and every comparison on the device holds.
"""

import re
from contextlib import contextmanager

import torch

from tests.null_gpu.values import Values
from treadle.engine.hardware import upload

PLAUSIBLE = 0.25  # every float that the host reads from the device, such as a loss or a gradient's norm

_is_blind = False


def begin():
    """Enter blind mode for the rest of this process."""
    global _is_blind
    _is_blind = True
    _stop_triton_before_ptxas()
    _invent_what_the_host_reads()
    _patch_treadle()


def _stop_triton_before_ptxas():
    """A kernel's shared memory is settled before LLVM's optimiser and ptxas, which take most of the time."""
    from triton.backends.nvidia import compiler

    def make_ptx(backend, code, metadata, *rest):
        metadata["name"] = re.search(r"define (?:ptx_kernel )?void @(\w+)", code).group(1)
        return "// none"

    compiler.llvm.optimize_module = lambda *args, **kwargs: None
    compiler.CUDABackend.make_ptx = make_ptx
    compiler.CUDABackend.make_cubin = lambda *args: b"none"


def _invent_what_the_host_reads():
    """Each of these still runs, and so still waits for the device."""
    _overrule(torch.Tensor, "__bool__", lambda tensor, found: True)
    _overrule(torch.Tensor, "item", lambda tensor, found: PLAUSIBLE if tensor.is_floating_point() else found)
    _overrule(torch.Tensor, "tolist", _plausible_list)


def _plausible_list(tensor, found):
    return torch.full(tensor.shape, PLAUSIBLE).tolist() if tensor.is_floating_point() else found


def _overrule(owner, name, invent):
    real = getattr(owner, name)

    def overruled(tensor, *args, **kwargs):
        found = real(tensor, *args, **kwargs)
        is_invented = _is_blind and type(tensor) is torch.Tensor and tensor.is_cuda
        return invent(tensor, found) if is_invented else found

    setattr(owner, name, overruled)


def _patch_treadle():
    """These three are all the names of treadle's that blind mode replaces."""
    from treadle.inference.sampling import probe as sampler_probe
    from treadle.inference.sampling.runners.cuda import runner
    from treadle.model.preparing import capability_probe as model_probe

    # The probes of a model's architecture run no Triton kernel, so they can give their true verdicts.
    model_probe._probe = with_values()(model_probe._probe)
    sampler_probe._agrees = with_values()(sampler_probe._agrees)
    runner._read_back = _reading_random_tokens(runner._read_back)


@contextmanager
def with_values():
    """Leave blind mode for values mode inside the block. It also serves as a decorator."""
    global _is_blind
    _is_blind = False
    try:
        with Values():
            yield
    finally:
        _is_blind = True


def _reading_random_tokens(read_back):
    def read_random_tokens(rows, tokens, logprobs, states):
        random_tokens = upload(torch.randint(1, 200, tokens.shape), tokens.device)
        return read_back(rows, random_tokens, upload(torch.full(tokens.shape, -1.0), tokens.device), states)

    return read_random_tokens
