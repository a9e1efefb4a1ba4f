"""One measured comparison."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """Both figures are costs, so less is better."""

    what: str
    unit: str
    ours: float
    peer: float
    peer_name: str

    @property
    def gain(self) -> float:
        return self.peer / self.ours

    def __str__(self) -> str:
        return f"{self.what}: {self.ours:.4g} {self.unit}; {self.peer_name} {self.peer:.4g}; {self.gain:.2f}x"
