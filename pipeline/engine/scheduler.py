"""Which prompts to prefill next. A sequence is admitted with every page that it can come to need."""

from dataclasses import dataclass, replace

from pipeline.engine.budget import Budget
from pipeline.engine.ledger import Ledger, Size
from pipeline.engine.prefixes import Segment, build_tree
from pipeline.engine.sequence import Sequence
from pipeline.kv.layout import coded_pages

_JOIN_SHARE = 16
"""A running batch takes in no rows until one slot in this many is free, so that prefill passes are well filled."""


@dataclass(frozen=True, slots=True)
class PrefillBatch:
    """Children of one segment: all stems, or all leaves. Their slots and pages are assigned."""

    parent: Segment
    segments: list[Segment]

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for segment in self.segments for sequence in segment.sequences]


class Scheduler:
    def __init__(self, budget: Budget, image_token: int | None = None) -> None:
        self.budget = budget
        self.ledger = Ledger()
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        self._image_token = image_token
        self._stems: list[Segment] = []
        """Those that are prefilled and have children that are not. The last is the one to go on with."""
        self._largest = 0
        self._next_size: Size | None = None
        self._idle = 0
        """The free slots, summed over the steps for which a pass has been put off."""

    def plan(self, sequences: list[Sequence]) -> None:
        """Take the next window. Nothing may be waiting."""
        budget = self.budget
        least_saving = budget.pass_tokens if budget.shares else float("inf")
        root = build_tree(
            sequences, self._image_token, least_saving, max(1, budget.most_slots // 4), budget.whole_images
        )
        self.waiting, self._stems = dict.fromkeys(sequences), [root]
        self._largest = max(sequence.task.pages for sequence in sequences)
        longest = max(sequence.task.prefilled for sequence in sequences)
        own, shared = [], 0
        for segment in root.walk():
            alone = len(segment.sequences) == 1
            shared += 0 if alone else segment.new_pages
            before = coded_pages(segment.start if alone else segment.end)
            own += [sequence.task.pages - before for sequence in segment.sequences]
        wanted = budget.wanted(own, shared, self._largest, longest, self.ledger.used)
        self._next_size = budget.settle(self.ledger.size, wanted, self._largest, longest)

    def has_room_for(self, count: int) -> bool:
        """Whether the batch has a free slot, and `count` more rows would be worth a prefill pass."""
        running = len(self.running)
        return running < self.budget.most_slots and count >= max(1, running // _JOIN_SHARE)

    def next_batch(self) -> PrefillBatch | None:
        """None means that the running sequences must go on first. Call `prefilled` before asking again."""
        if not self.waiting or not self._resize() or self._put_off():
            return None
        parent, segments, longest, tokens = self._stems[-1], list[Segment](), 0, 0
        while parent.children:
            child = parent.children[-1]
            longest = max(longest, child.tokens)
            if segments and not self._suits(parent, child, segments, longest, tokens + child.tokens):
                break
            if self._has_room(child):
                segments.append(self._admit(parent, parent.children.pop()))
                tokens += child.tokens
            elif self.running or segments:
                break
            else:
                # Not even an empty pool holds all these samples of one prompt.
                half = len(child.sequences) // 2
                assert half, "a sequence that cannot run alone was planned"
                parent.children.append(replace(child, sequences=child.sequences[:half]))
                # The first half's rows let go of their images before the second half is prefilled.
                child.sequences, child.task = child.sequences[half:], child.sequences[half].task
        return PrefillBatch(parent, segments) if segments else None

    def prefilled(self, batch: PrefillBatch) -> None:
        if not batch.parent.children:
            self.ledger.release(self._stems.pop().pages)
            batch.parent.past = None
        for segment in reversed(batch.segments):
            if segment.children:
                self._stems.append(segment)
            else:
                self.ledger.release(segment.pages)

    def finish(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.ledger.release_slot(sequence.slot)
        self.ledger.release(sequence.pages)

    def abandon(self) -> list[Sequence]:
        """Give up the pool, and return every sequence that has not finished."""
        sequences = [*self.running, *self.waiting]
        self.ledger, self.waiting, self.running, self._stems = Ledger(), {}, {}, []
        return sequences

    def _resize(self) -> bool:
        """Bring the ledger to the size that the window was planned for, unless it has to empty first."""
        if self._next_size is not None:
            if any(new < old for new, old in zip(self._next_size, self.ledger.size, strict=True)):
                if self.running:
                    return False
                self.ledger = Ledger()
            self.ledger.grow(self._next_size)
            self._next_size = None
        return True

    def _put_off(self) -> bool:
        """Whether to let more slots fall free first. They stay idle until that has wasted as much as a pass costs."""
        free, slots = self.ledger.free.slots, self.ledger.size.slots
        if free >= len(self.waiting):
            return False
        if free < max(1, slots // _JOIN_SHARE):
            self._idle = 0
            return True
        price = self.budget.pass_steps * slots
        if not self.running:
            self._idle = price
        if self._idle >= price:
            return False
        self._idle += free
        return True

    def _suits(self, parent: Segment, child: Segment, segments: list[Segment], longest: int, tokens: int) -> bool:
        """Whether `child` should share a forward pass with `segments`. `longest` and `tokens` are of them all."""
        if bool(child.children) != bool(segments[0].children):
            return False
        rows = len(segments) + 1
        if rows * longest > min(self.budget.batch_tokens, tokens + self.budget.pass_tokens):
            return False
        # Plain attention copies the shared past for each row.
        if rows * parent.end * self.budget.costs.context > self.budget.work_bytes(parent.end) // 2:
            return False
        if not child.children:
            return True
        # Stems wait their turn holding pages and exact tokens, and must leave room for any one sequence.
        stems = [*self._stems, *segments, child]
        return (
            sum(coded_pages(stem.end) for stem in stems) + self._largest <= self.ledger.size.pages
            and sum(stem.end - stem.next_chunk for stem in stems) <= self.budget.batch_tokens
            and len(stems) <= self.budget.most_stems
        )

    def _has_room(self, child: Segment) -> bool:
        pages = child.new_pages + sum(sequence.task.pages - coded_pages(child.end) for sequence in child.sequences)
        return len(child.sequences) <= self.ledger.free.slots and pages <= self.ledger.free.pages

    def _admit(self, parent: Segment, child: Segment) -> Segment:
        child.pages = self.ledger.extend(parent.pages, coded_pages(child.end))
        for sequence in child.sequences:
            sequence.slot = self.ledger.take_slot()
            sequence.pages = self.ledger.extend(child.pages, sequence.task.pages)
            del self.waiting[sequence]
            self.running[sequence] = None
        return child
