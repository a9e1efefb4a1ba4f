"""Which of a sequence's tokens are exact and which are coded. It follows from the length alone.

    | ANCHORS, exact | page 0 | page 1 | ... | 32 to 63 recent tokens, exact |

A sequence's exact tokens share one block of EXACT rows: the anchors, then a ring of two pages.
"""

from typing import TypeVar

import numpy as np

PAGE = 32
ANCHORS = 4
RING = 2 * PAGE
EXACT = ANCHORS + RING
CHUNK = 2048
"""Prefill starts a new chunk at each multiple of this, unless the prompt is about to end."""

Count = TypeVar("Count", int, np.ndarray)


def coded_pages(length: Count) -> Count:
    """How many pages have been coded once `length` tokens are held."""
    pages = (length - ANCHORS - PAGE) // PAGE
    return pages * (pages > 0)


def page_start(page: Count) -> Count:
    """The position of a page's first token."""
    return ANCHORS + page * PAGE


def first_visible_page(position: Count, window: int | None) -> Count:
    """The oldest page that the token at `position` attends to."""
    if window is None:
        return position * 0
    page = (position + 1 - window - ANCHORS) // PAGE
    coded = coded_pages(position)
    return page * (page > 0) - (page - coded) * (page > coded)


def window_pages(window: int) -> int:
    """The most pages that a sliding window needs at once. Its page table is used in a circle."""
    return window // PAGE + 1


def table_column(page: np.ndarray, window: int | None) -> np.ndarray:
    """Where in a sequence's page table a page is named."""
    return page % window_pages(window) if window else page


def exact_row(position: np.ndarray) -> np.ndarray:
    """Where in the exact block a token lies."""
    return np.where(position < ANCHORS, position, ANCHORS + (position - ANCHORS) % RING)


def exact_positions(coded: np.ndarray) -> np.ndarray:
    """(B,) coded pages -> (B, EXACT): the position that each row of the exact block stands for."""
    rows = np.arange(EXACT)
    oldest = page_start(coded)[:, None]
    return np.where(rows < ANCHORS, rows, oldest + (rows - oldest) % RING)


def pages_to_code(lengths: np.ndarray, base: int, window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The pages that a prefill to these (B,) lengths codes: the lane of each, and its number counted from `base`."""
    lengths = lengths[:, None]
    coded = coded_pages(lengths)
    pages = np.arange(base, coded.max())
    lane, index = np.nonzero((pages >= first_visible_page(lengths, window)) & (pages < coded))
    return lane, index


def exact_sources(lengths: np.ndarray, base: int) -> np.ndarray:
    """(B,) lengths -> (B, EXACT): the token that fills each row of the exact block, or 0 for a row not yet reached.

    Tokens are counted in a run of the anchors and then all from page `base` on.
    """
    positions = exact_positions(coded_pages(lengths))
    return np.where(positions < ANCHORS, positions, positions - base * PAGE) * (positions < lengths[:, None])
