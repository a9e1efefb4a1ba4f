"""How much the engine may do at once, and how large a pool a window of rows should get."""

import math
from dataclasses import dataclass

from pipeline.engine.ledger import Size
from pipeline.kv.layout import CHUNK

_MOST_REUSED = 8 << 30
_HEADROOM = 1.25
"""A pool that has to grow a second time grows by at least this, since each new size compiles the step again."""
_MOST_STATES = 4


@dataclass(frozen=True)
class Costs:
    """A model's needs, in bytes."""

    page: int
    slot: int
    """A sequence's exact tokens, and its logits while a token is drawn."""
    token: int
    """The work space for each token of a prefill batch."""
    context: int
    """The work space for each token that comes before a chunk."""
    stem: int = 0
    """The recurrent state that a shared prefix keeps."""


@dataclass
class Budget:
    costs: Costs
    spare_bytes: int
    """The ceiling less the weights."""
    most_slots: int
    batch_tokens: int
    """The most tokens in a prefill batch, padding included. A chunk always runs whole."""
    pass_tokens: int
    """How many tokens of prefill cost as much as one more forward pass."""
    pass_steps: int = 0
    """How many decode steps cost as much as launching a prefill pass."""
    shares: bool = True
    whole_images: bool = False
    """Whether the tokens of an image see each other, and so must be prefilled in one pass."""

    @property
    def most_stems(self) -> float:
        """How many stems may wait their turn, apart from a chain of one inside another."""
        return _MOST_STATES if self.costs.stem else math.inf

    def pool_bytes(self, size: Size) -> int:
        return size.pages * self.costs.page + (size.slots + 1) * self.costs.slot

    def work_bytes(self, longest_prompt: int) -> int:
        # A chunk runs on to the end of an image that must stay whole.
        tokens = max(self.batch_tokens, min(longest_prompt, CHUNK * (6 if self.whole_images else 5) // 4))
        return tokens * self.costs.token + longest_prompt * self.costs.context + _MOST_STATES * self.costs.stem

    def alone_bytes(self, prompt: int, pages: int) -> int:
        return self.work_bytes(prompt) + self.pool_bytes(Size(1, pages))

    def fits(self, size: Size, longest_prompt: int) -> bool:
        return self.work_bytes(longest_prompt) + self.pool_bytes(size) <= self.spare_bytes

    def reuse_bytes(self, size: Size) -> int:
        """What MLX may keep of freed buffers beside this pool. By default it keeps them until the device is full."""
        unused = self.spare_bytes - self.pool_bytes(size) - self.work_bytes(0)
        return min(_MOST_REUSED, max(unused, self.work_bytes(0) // 2))

    def wanted(self, own_pages: list[int], shared_pages: int, largest: int, longest_prompt: int, used: Size) -> Size:
        """The pool for sequences that each need `own_pages`, beside `used`. It holds a table of `largest` pages."""
        room = self.spare_bytes - self.work_bytes(longest_prompt) - self.costs.slot
        mean = (sum(own_pages) + shared_pages) / len(own_pages)
        affordable = min(
            room // (self.costs.slot + mean * self.costs.page),
            (room - largest * self.costs.page) // self.costs.slot,
        )
        slots = max(1, min(self.most_slots, used.slots + len(own_pages), int(affordable)))
        # Rows of like length run together, so the longest may all be there at once.
        pages = min(shared_pages, slots * largest) + sum(sorted(own_pages)[-slots:])
        pages += used.pages if len(own_pages) < slots else 0
        return Size(slots, max(largest, min(pages, (room - slots * self.costs.slot) // self.costs.page)))

    def settle(self, current: Size, wanted: Size, largest: int, longest_prompt: int) -> Size:
        """The size to go on with. Where it is below `current`, the pool must first empty."""

        def grown(factor: float) -> Size:
            slots, pages = (
                now if now >= want else max(want, int(now * factor)) for now, want in zip(current, wanted, strict=True)
            )
            return Size(min(slots, self.most_slots), pages)

        choices = [grown(_HEADROOM), grown(1)]
        if current.pages >= largest and all(now * _HEADROOM >= want for now, want in zip(current, wanted, strict=True)):
            choices.append(current)
        return next((size for size in choices if self.fits(size, longest_prompt)), wanted)

    def retreat(self, slots: int) -> None:
        """The device ran out of memory with a pool of this many slots: do about half as much at once from now on."""
        self.most_slots = max(1, min(slots, self.most_slots) // 2)
        self.batch_tokens = self.batch_tokens // 2 if self.most_slots > 1 else 0
