"""Tells when two answers stand at like places in strings with a `maxLength`, so that one mask serves both.

There every character gives llguidance a new state, and near the limit a mask takes it up to a millisecond. But once a
string may end, and if only its length is constrained, each later mask in it is the first less the tokens that no longer
fit. The first mask and the room that is left therefore decide it.
"""

import json
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from pipeline.sampling.grammar import is_unsatisfiable

_FILLER = "<"
"""Few formats, patterns or literals take it. A string that refuses it has no room, so its masks are computed."""
_SCALARS = ("null", "boolean", "integer", "number")


@lru_cache(maxsize=256)
def bounds_only_lengths(schema: str) -> bool:
    """Whether the schema has a maxLength, and only length constrains any of its strings that take the filler."""
    if '"maxLength"' not in schema:
        return False
    nodes: list[dict[str, Any]] = []

    def note(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    json.loads(schema, object_hook=note)
    return not any(_constrains_text(word, value) for node in nodes for word, value in node.items())


def _constrains_text(word: str, value: Any) -> bool:
    match word, value:
        case "enum" | "const", _:
            return _FILLER in json.dumps(value)
        case "pattern" | "format", str():
            return not is_unsatisfiable({"type": "string", word: value, "allOf": [{"pattern": _FILLER}]})
        case "anyOf" | "oneOf", list():
            # One string may then be read by several branches, which drop out as it grows.
            return sum(not (isinstance(branch, dict) and branch.get("type") in _SCALARS) for branch in value) > 1
    return False


@dataclass(slots=True)
class Place:
    """Where an answer stands in a string."""

    room: int = 0
    """Characters known to fit, exact when under the ruler's `length`. 0 unless in a value that may end here."""
    first_digest: int | None = None
    """Of the first mask in this string that had room."""


class Ruler:
    """Follows the room in a string, for a schema that `bounds_only_lengths`."""

    def __init__(self, tokenizer: LLTokenizer, length: int) -> None:
        """`length` is the most characters that one token can add, so more room than that changes no mask."""
        self._tokenizer, self.length = tokenizer, length
        self._end_of_key = [*tokenizer.greedy_tokenize('"'), *tokenizer.greedy_tokenize(":")]
        self._filling = tokenizer.greedy_tokenize(_FILLER) * 2 * length
        self._characters = cache(self._count_characters)

    def key(self, place: Place) -> tuple[int | None, int]:
        """Places that have room and a first digest have the same mask if they have the same key."""
        return place.first_digest, min(place.room, self.length)

    def move(self, place: Place, matcher: LLMatcher, token: int) -> None:
        """Past a token that the matcher has just taken."""
        if place.room and (characters := self._characters(token)):
            exact = place.room < self.length
            place.room -= characters
            if exact or place.room >= self.length:
                return
        if place.first_digest is not None and b'"' in self._tokenizer.decode_bytes([token]):
            place.first_digest = None
        place.room = self.measure(matcher)

    def measure(self, matcher: LLMatcher) -> int:
        if not self._may_end_value(matcher):
            return 0
        room = matcher.validate_tokens(self._filling)
        # A lexer that gives out on the way stops short with no error, and then takes no quote either.
        return room if self._may_end_value(matcher) else 0

    def _may_end_value(self, matcher: LLMatcher) -> bool:
        """It takes a quote, and unlike a key no colon after it."""
        return matcher.validate_tokens(self._end_of_key) == 1

    def _count_characters(self, token: int) -> int:
        """0 for a token with a quote, an escape or part of a character."""
        text = self._tokenizer.decode_bytes([token]).decode(errors="replace")
        return 0 if {'"', "\\", "\ufffd"} & set(text) else len(text)
