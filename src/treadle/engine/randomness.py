"""The global random generators of Python, NumPy and torch, saved and restored together."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_everything(seed: int, device: torch.device) -> None:
    """Seed the generators of Python, NumPy and torch's CPU, and that of this device but of no other."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Generators:
    """The global random generators of the host and of one device, as an object whose state can be saved."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def state_dict(self) -> dict[str, Any]:
        version, twister_state, next_gauss = random.getstate()
        state = {
            "python": (version, np.array(twister_state), next_gauss),
            "numpy": np.random.get_state(),
            "cpu": torch.get_rng_state(),
        }
        if self.device.type != "cpu":
            state[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, twister_state, next_gauss = state["python"]
        random.setstate((version, tuple(twister_state.tolist()), next_gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        # A run that has moved to another kind of device has no saved state for it.
        if self.device.type != "cpu" and self.device.type in state:
            torch.get_device_module(self.device).set_rng_state(state[self.device.type], self.device)


class RandomState:
    """A snapshot of the global random generators, taken when this object is made."""

    def __init__(self, device: torch.device) -> None:
        self._generators = Generators(device)
        self._state = self._generators.state_dict()

    def restore(self) -> None:
        self._generators.load_state_dict(self._state)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Inside the block, draw again the numbers that followed the snapshot. Then put the generators back."""
        current = RandomState(self._generators.device)
        self.restore()
        try:
            yield
        finally:
            current.restore()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Inside the block, draw random numbers from `seed`. Then put the generators back as they were."""
    with RandomState(device).replayed():
        seed_everything(seed, device)
        yield
