"""Tells when two answers stand at like places in strings with a `maxLength`, so that one mask serves both.

There every character gives llguidance a new state, and near the limit a mask takes it up to a millisecond. But once a
string may end, and if only its length is constrained, each later mask in it is the first less the tokens that no longer
fit. The first mask and the room that is left therefore decide it.
"""

import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer

_FILLER = "~"
_CONTENT_RULES = {"pattern", "patternProperties", "format"}


def bounds_only_lengths(schema: str) -> bool:
    """Whether the schema has a maxLength, and what may follow in a string that takes the filler depends on no text."""
    nodes: list[dict[str, Any]] = []

    def note(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    json.loads(schema, object_hook=note)
    words = {word for node in nodes for word in node}
    choices = [node[word] for node in nodes for word in ("anyOf", "oneOf") if isinstance(node.get(word), list)]
    forks = any(len(branches) - branches.count({"type": "null"}) > 1 for branches in choices)
    return "maxLength" in words and not (words & _CONTENT_RULES or forks or _FILLER in schema)


class Ruler:
    """Measures the room in a string, for a schema that `bounds_only_lengths`."""

    def __init__(self, tokenizer: LLTokenizer, length: int) -> None:
        """`length` is the most characters that one token can add."""
        self._tokenizer, self.length = tokenizer, length
        self._end_of_key = [*tokenizer.greedy_tokenize('"'), *tokenizer.greedy_tokenize(":")]
        self._filling = tokenizer.greedy_tokenize(_FILLER) * length

    def room(self, matcher: LLMatcher) -> int:
        """The characters that still fit, up to `length`. 0 unless in a value that may end here."""
        return matcher.validate_tokens(self._filling) if matcher.validate_tokens(self._end_of_key) == 1 else 0

    def may_end_string(self, token: int) -> bool:
        return b'"' in self._tokenizer.decode_bytes([token])
