"""Loss scaling for float16. torch's GradScaler looks for overflows itself, so each rank would decide on its own."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000  # updates
_SMALLEST_SCALE = 2.0**-16


@dataclass
class LossScale:
    """A dynamic loss scale, which halves after a skipped update and doubles after a long streak without one."""

    enabled: bool
    value: float = 2.0**16
    streak: int = 0  # the updates since the value last changed

    @property
    def factor(self) -> float:
        """The number by which losses are multiplied."""
        return self.value if self.enabled else 1.0

    def update(self, *, skipped: bool) -> None:
        if not self.enabled:
            return
        self.streak += 1
        if skipped:
            self.value = max(self.value / 2, _SMALLEST_SCALE)
            self.streak = 0
        elif self.streak == _GROWTH_INTERVAL:
            self.value *= 2
            self.streak = 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "streak": self.streak}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value = state["value"]
        self.streak = int(state["streak"])
