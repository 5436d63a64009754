"""Splits weights into buckets, and broadcasts them from the trainer's first rank to the workers."""

import socket
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.internals.torch import copy_each, separate_group
from treadle.model.weights.tensor_files import bytes_of
from treadle.model.weights.weightless import NamedTensor

Bucket = dict[str, Tensor]  # contiguous weights that are sent together
Contents = dict[str, tuple[torch.Size, torch.dtype]]  # what a worker must know of a bucket to receive it

LOOPBACK = ("127.0.0.1", "::1")
_TIMEOUT = timedelta(seconds=120)  # This can be short, since the workers stand ready before anything is sent.


def buckets(weights: Iterable[NamedTensor], size: float) -> Iterator[Bucket]:
    """Split weights into buckets of at most `size` bytes. A larger tensor gets a bucket of its own."""
    bucket: Bucket = {}
    filled = 0
    for name, weight in weights:
        if bucket and filled + weight.nbytes > size:
            yield bucket
            bucket = {}
            filled = 0
        bucket[name] = weight.contiguous()
        filled += weight.nbytes
    if bucket:
        yield bucket


def contents(bucket: Bucket) -> Contents:
    return {name: (weight.shape, weight.dtype) for name, weight in bucket.items()}


def checksums(weights: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: zlib.crc32(bytes_of(weight).cpu().numpy().data) for name, weight in weights.items()}


@dataclass(frozen=True)
class Rendezvous:
    """Where the members of a process group find one another: at a host and port, or in a file."""

    location: str  # a host, or without a port, the path of a file
    port: int | None
    size: int  # the number of members

    def store(self) -> dist.Store:
        if self.port is None:
            return dist.FileStore(self.location, self.size)
        return dist.TCPStore(self.location, self.port, timeout=_TIMEOUT)


def open_store(host: str, size: int) -> tuple[dist.Store, Rendezvous]:
    """Open the store of a new process group, and return it with the place where the other members find it.

    The store listens on `host` alone, where by default torch's would listen on every address.
    """
    if host in LOOPBACK:  # A file serves better here, since torch's client would ask a name server about the address.
        file = f"{tempfile.gettempdir()}/treadle-{uuid.uuid4().hex}"
        rendezvous = Rendezvous(file, port=None, size=size)
        return rendezvous.store(), rendezvous
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, Rendezvous(host, port=port, size=size)


class Channel:
    """One member's end of the process group that carries the weights. Rank 0 sends, and the others receive.

    The group is separate from the trainer's own, so that it can be made again when a worker dies.
    """

    def __init__(
        self, rendezvous: Rendezvous, rank: int, host: str, device: torch.device, store: dist.Store | None = None
    ) -> None:
        """`host` is this member's own address. Rank 0 passes the `store` that it has opened."""
        self._store = store or rendezvous.store()
        self._device = device
        # On a GPU, a bucket is sent as one tensor. On a CPU, packing it would take as long as sending it.
        self._packs = device.type != "cpu"
        nccl = device.type == "cuda"
        self._group = separate_group(self._store, rank, rendezvous.size, host=host, nccl=nccl, timeout=_TIMEOUT)

    def send(self, bucket: Bucket) -> None:
        weights = [weight.to(self._device) for weight in bucket.values()]
        if self._packs:
            packed = torch.cat([bytes_of(weight) for weight in weights])
            self._broadcast([packed])
        else:
            self._broadcast(weights)

    def receive(self, targets: Bucket) -> None:
        """Receive the next bucket into these contiguous tensors."""
        if not self._packs:
            self._broadcast(targets.values())
            return
        sizes = [target.nbytes for target in targets.values()]
        packed = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        self._broadcast([packed])
        copy_each([bytes_of(target) for target in targets.values()], packed.split(sizes))

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        started = [self._group.broadcast([tensor]) for tensor in tensors]
        for work in started:
            work.wait()
