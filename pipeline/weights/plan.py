"""Which width each matrix gets. No tensors here, only sizes and sensitivities."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.errors import JobError

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)
TOLERANCE = 0.1

Sensitivity = dict[int, float]
"""By group size: the KL divergence that a matrix would add if one quantizer step spanned each group's range."""


class Width(NamedTuple):
    bits: int
    group_size: int


@dataclass(frozen=True)
class Layer:
    path: str
    size: int
    columns: int
    float_bits: int
    """Of one unquantized weight, and so of each group's scale and of its bias."""
    fixed: Width | None = None
    twins: tuple[str, ...] = ()
    """Other layers that the loader fills from the same tensor. They take the same width, and count in `size`."""

    def stored_bits(self, width: Width) -> int:
        return self.size * width.bits + self.size // width.group_size * 2 * self.float_bits


class Budget:
    """`bits` a parameter, averaged over `parameters` that took `source_bits`, of which `layers` can be quantized."""

    def __init__(self, layers: list[Layer], parameters: int, source_bits: int, bits: float) -> None:
        """Raises JobError if no choice of widths comes to that average."""
        self._layers, self._parameters, self._bits = layers, parameters, bits
        self._unquantized = source_bits - sum(layer.size * layer.float_bits for layer in layers)
        least, most = (self.average(self._extreme(pick, BITS[0])) for pick in (min, max))
        if not least <= bits <= most + TOLERANCE:
            raise JobError(f"model.weight_bits={bits:g} cannot be met: this model takes {least:.2f} to {most:.2f}")
        # A short text can make a matrix look idle that other text needs, so none falls far below the rest.
        floors = [floor for floor in BITS if floor <= bits - 1 and self.average(self._extreme(min, floor)) <= bits]
        self._floor = max(floors, default=BITS[0])

    def average(self, widths: dict[str, Width]) -> float:
        quantized = sum(layer.stored_bits(widths[layer.path]) for layer in self._layers)
        return (self._unquantized + quantized) / self._parameters

    def spend(self, sensitivities: dict[str, Sensitivity]) -> dict[str, Width]:
        """From the narrowest widths, keep taking the step that removes most divergence for each bit, while one fits."""
        widths = self._extreme(min, self._floor)
        spare = (self._bits - self.average(widths)) * self._parameters
        steps: list[tuple[float, int, int, Width, Width]] = []

        def offer(index: int) -> None:
            layer = self._layers[index]
            now, sensitivity = widths[layer.path], sensitivities[layer.path]
            for wider in _choices(layer, self._floor):
                if (cost := layer.stored_bits(wider) - layer.stored_bits(now)) > 0:
                    change = divergence(sensitivity, wider) - divergence(sensitivity, now)
                    if change <= 0:
                        heapq.heappush(steps, (change / cost, cost, index, now, wider))

        for index in range(len(self._layers)):
            offer(index)
        while steps:
            _, cost, index, start, wider = heapq.heappop(steps)
            if widths[self._layers[index].path] == start and cost <= spare:
                widths[self._layers[index].path] = wider
                spare -= cost
                offer(index)
        if self._bits - (reached := self.average(widths)) > TOLERANCE:
            raise JobError(f"model.weight_bits={self._bits:g} cannot be met: the nearest below it is {reached:.2f}")
        return widths

    def _extreme(self, pick: Callable[..., Width], floor: int) -> dict[str, Width]:
        return {layer.path: pick(_choices(layer, floor), key=layer.stored_bits) for layer in self._layers}


def divergence(sensitivity: Sensitivity, width: Width) -> float:
    return sensitivity[width.group_size] / (2**width.bits - 1) ** 2


def _choices(layer: Layer, floor: int) -> list[Width]:
    if layer.fixed:
        return [layer.fixed]
    return [Width(bits, group) for bits in BITS for group in GROUPS if bits >= floor and layer.columns % group == 0]
