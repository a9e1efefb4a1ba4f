"""From the text of a JSON Schema to the llguidance grammar that enforces it."""

import json
from functools import lru_cache

from llguidance import LLMatcher

MAX_SCHEMA_LENGTH = 1_000_000


def check_schema(text: str) -> None:
    """Raise ValueError, with the cause in one line, unless all of the schema can be enforced."""
    schema_grammar(text)


def schema_grammar(text: str) -> str:
    if len(text) > MAX_SCHEMA_LENGTH:
        raise ValueError(f"the schema has {len(text):,} characters, and the limit is {MAX_SCHEMA_LENGTH:,}")
    grammar, problem = _translate(text)
    if problem:
        raise ValueError(" ".join(problem.split())[:400])
    return grammar


@lru_cache(maxsize=256)
def _translate(text: str) -> tuple[str, str]:
    """The grammar and what is wrong with it. Both are cached, since a bad schema also comes in every row."""
    try:
        schema = json.loads(text)
        if not isinstance(schema, dict):
            return "", "the schema is not a JSON object"
        # Under this key a schema could tell llguidance to skip keywords, or to write what is not JSON.
        schema.pop("x-guidance", None)
        # Given free whitespace, a small model can write it until max_tokens.
        grammar = LLMatcher.grammar_from_json_schema(
            json.dumps(schema),
            overrides={"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
        )
    except (ValueError, RecursionError) as error:
        return "", f"the schema cannot be read as JSON: {error}"
    # A warning tells of a keyword that would be ignored, so it counts as an error.
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    return grammar, f"the schema cannot be enforced: {problems[0]}" if problems else ""
