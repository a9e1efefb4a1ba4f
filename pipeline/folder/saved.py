"""The rows that an earlier run left in results.jsonl or dropped.jsonl."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.folder.lines import read_saved


class SavedRows:
    """Finds each whole row by its digest, in 42 bytes of memory a row."""

    def __init__(self, path: Path) -> None:
        self.end = 0
        """Where the file's whole content ends. A half-written line or row may follow."""
        self._offsets, self._lengths, self._flaws = array("q"), array("q"), bytearray()
        digests = array("Q")
        if path.exists():
            self._scan(path, digests)
        order = np.argsort(digests, kind="stable")
        # A memoryview gives Python ints, which `bisect` searches faster than NumPy does for a single key.
        self._order, self._digests = order.data, np.asarray(digests)[order].data
        self._taken = bytearray(len(order))

    def __len__(self) -> int:
        return len(self._taken)

    def __contains__(self, digest: int) -> bool:
        return self._find(digest) is not None

    def take(self, digest: int) -> tuple[int, int, int] | None:
        """The offset, length and flaws of the row with this digest, which is marked as still wanted."""
        index = self._find(digest)
        if index is None:
            return None
        self._taken[index] = True
        return self._offsets[index], self._lengths[index], self._flaws[index]

    def untaken(self) -> Iterator[tuple[int, int]]:
        """The offset and length of each row that the input no longer has."""
        return ((self._offsets[i], self._lengths[i]) for i, taken in enumerate(self._taken) if not taken)

    def _find(self, digest: int) -> int | None:
        at = bisect_left(self._digests, digest)
        return self._order[at] if at < len(self) and self._digests[at] == digest else None

    def _scan(self, path: Path, digests: array) -> None:
        offset = start = 0
        flaws, expected = 0, None  # `expected` is the digest and index of the next line of an open row.
        with open(path, "rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    break
                saved = read_saved(line)
                if saved is not None and saved.index_in_row == 0:
                    start, flaws, expected = offset, 0, (saved.digest, 0)
                offset += len(line)
                if saved is None or (saved.digest, saved.index_in_row) != expected:
                    self.end, expected = offset, None
                    continue
                flaws |= saved.flaws
                expected = (saved.digest, saved.index_in_row + 1)
                if saved.index_in_row + 1 == saved.lines_in_row:
                    digests.append(saved.digest)
                    self._offsets.append(start)
                    self._lengths.append(offset - start)
                    self._flaws.append(flaws)
                    self.end, expected = offset, None
