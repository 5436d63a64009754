"""Weights in buckets, and the collective that carries them from the trainer's first rank to the workers."""

import socket
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.internals.torch import copy_each, separate_group

Bucket = dict[str, Tensor]
Contents = dict[str, tuple[torch.Size, torch.dtype]]

LOOPBACK = ("127.0.0.1", "::1")
_TIMEOUT = timedelta(seconds=120)  # workers stand ready before anything is sent


def buckets(weights: Iterable[tuple[str, Tensor]], size: float) -> Iterator[Bucket]:
    """Split weights into buckets of at most `size` bytes, unless one tensor is larger."""
    bucket: Bucket = {}
    filled = 0
    for name, weight in weights:
        if bucket and filled + weight.nbytes > size:
            yield bucket
            bucket, filled = {}, 0
        bucket[name], filled = weight.contiguous(), filled + weight.nbytes
    if bucket:
        yield bucket


def contents(bucket: Bucket) -> Contents:
    return {name: (weight.shape, weight.dtype) for name, weight in bucket.items()}


def checksums(weights: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: zlib.crc32(_as_bytes(weight).cpu().numpy().data) for name, weight in weights.items()}


@dataclass(frozen=True)
class Rendezvous:
    """Where the members of a process group find one another."""

    host: str  # or with no port, a file
    port: int | None
    size: int

    def store(self) -> Any:
        if self.port is None:
            return dist.FileStore(self.host, self.size)
        return dist.TCPStore(self.host, self.port, timeout=_TIMEOUT)


def open_store(host: str, size: int) -> tuple[Any, Rendezvous]:
    """A rendezvous store that listens on that address alone, where torch's own would listen on all."""
    if host in LOOPBACK:  # torch's client would ask a name server about it
        rendezvous = Rendezvous(f"{tempfile.gettempdir()}/treadle-{uuid.uuid4().hex}", None, size)
        return rendezvous.store(), rendezvous
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(host, port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach())
    return store, Rendezvous(host, port, size)


class Channel:
    """A process group apart from the trainer's, so that it can be made again when a worker dies."""

    def __init__(self, rendezvous: Rendezvous, rank: int, host: str, device: torch.device, store: Any = None) -> None:
        self._store = store or rendezvous.store()
        self._device, self._packs = device, device.type != "cpu"  # on a CPU, packing takes as long as sending
        nccl = device.type == "cuda"
        self._group = separate_group(self._store, rank, rendezvous.size, host=host, nccl=nccl, timeout=_TIMEOUT)

    def send(self, bucket: Bucket) -> None:
        weights = [weight.to(self._device) for weight in bucket.values()]
        self._broadcast([torch.cat([_as_bytes(weight) for weight in weights])] if self._packs else weights)

    def receive(self, targets: Bucket) -> None:
        if not self._packs:
            return self._broadcast(targets.values())
        sizes = [target.nbytes for target in targets.values()]
        self._broadcast([packed := torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)])
        copy_each([_as_bytes(target) for target in targets.values()], packed.split(sizes))

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        for work in [self._group.broadcast([tensor]) for tensor in tensors]:
            work.wait()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)
