"""Who holds which slots and pages of the pool."""

from typing import NamedTuple

import numpy as np

SCRATCH_SLOT = 0
"""Given to no sequence. Padding lanes and stems write their exact tokens there."""


class Size(NamedTuple):
    slots: int = 0
    pages: int = 0


class Ledger:
    """A page is free once all who shared it have released it."""

    def __init__(self) -> None:
        self.size = Size()
        self._slots: list[int] = []
        self._pages: list[int] = []
        self._holders = np.zeros(0, np.int32)

    @property
    def free(self) -> Size:
        return Size(len(self._slots), len(self._pages))

    @property
    def used(self) -> Size:
        return Size(self.size.slots - len(self._slots), self.size.pages - len(self._pages))

    def grow(self, size: Size) -> None:
        self._slots[:0] = range(size.slots, self.size.slots, -1)
        self._pages[:0] = range(size.pages - 1, self.size.pages - 1, -1)
        self._holders = np.pad(self._holders, (0, size.pages - self.size.pages))
        self.size = size

    def take_slot(self) -> int:
        return self._slots.pop()

    def release_slot(self, slot: int) -> None:
        self._slots.append(slot)

    def extend(self, shared: list[int], length: int) -> list[int]:
        """A table of `length` pages that begins with a share of `shared`."""
        table = shared + [self._pages.pop() for _ in range(length - len(shared))]
        self._holders[table] += 1
        return table

    def release(self, table: list[int]) -> None:
        pages = np.array(table, np.int64)
        self._holders[pages] -= 1
        self._pages += pages[self._holders[pages] == 0].tolist()
