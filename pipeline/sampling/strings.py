"""Tells when two answers stand at like places in strings with a `maxLength`, so that one mask serves both.

There every character gives llguidance a new state, and near the limit a mask takes it up to a millisecond. But once a
string may end, and if only its length is constrained, each later mask in it is the first less the tokens that no longer
fit. The first mask and the room that is left therefore decide it.
"""

import json
from functools import lru_cache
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


class Ruler:
    """Measures the room in a string, for a schema that `bounds_only_lengths`."""

    def __init__(self, tokenizer: LLTokenizer, length: int) -> None:
        """`length` is the most characters that one token can add."""
        self._tokenizer, self.length = tokenizer, length
        self._end_of_key = [*tokenizer.greedy_tokenize('"'), *tokenizer.greedy_tokenize(":")]
        self._filling = tokenizer.greedy_tokenize(_FILLER) * length

    def room(self, matcher: LLMatcher) -> int:
        """The characters that still fit, up to `length`. 0 unless in a value that may end here."""
        room = matcher.validate_tokens(self._filling)
        # A value takes the quote and not the colon. Asked last, since a lexer that gave out above takes neither.
        return room if room and matcher.validate_tokens(self._end_of_key) == 1 else 0

    def may_end_string(self, token: int) -> bool:
        return b'"' in self._tokenizer.decode_bytes([token])
