"""Refusing prompts that the model's context cannot hold."""

from tokenizers import Tokenizer

from pipeline.errors import RowError

EXACT_CHARACTERS = 1 << 20
"""Up to this size a text is simply tokenized, so that its error gives the exact length."""
_PIECE = 1 << 16


def too_long(tokens: str, context_length: int, advice: str = "") -> RowError:
    return RowError(
        "prompt_too_long",
        f"the prompt has {tokens} tokens, and the model's context holds {context_length:,}, "
        f"the answer included{advice}",
    )


def refuse_giant(texts: list[str], encoder: Tokenizer, context_length: int) -> None:
    """Raise for texts far past the context, having tokenized little more than two contexts of them."""
    total = sum(map(len, texts))
    if total <= EXACT_CHARACTERS:
        return
    characters = tokens = 0
    for text in texts:
        for start in range(0, len(text), _PIECE):
            piece = text[start : start + _PIECE]
            characters += len(piece)
            tokens += len(encoder.encode(piece, add_special_tokens=False))
            # Cutting adds a token or two to a piece, so the factor is ample.
            if tokens > 2 * context_length:
                raise too_long(f"about {tokens * total // characters:,}", context_length)
