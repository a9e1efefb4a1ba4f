"""A byte-level BPE tokenizer of any size, built in memory, for benchmarks on models with random weights.

The text "w17 w905" is one token a word, so a prompt can be given an exact length. The vocabulary also has
every single byte, pieces of JSON and made-up words, so that an answer can follow a schema.
"""

import itertools
import string
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pipeline.sampling.text import byte_alphabet

VOCAB_SIZE = 128_256
BEGIN, END = "<|begin|>", "<|end|>"
CONTROL_TOKENS = [BEGIN, END, "<|system|>", "<|user|>", "<|assistant|>"]
END_TOKEN = CONTROL_TOKENS.index(END)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>' + message['content'] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CHAT_TOKENS = 4
"""How many tokens the chat template adds to one user message."""


def word_count(vocab_size: int = VOCAB_SIZE) -> int:
    """The words are w0 to w(count - 1). Each has a token with a leading space and one without."""
    return vocab_size // 4


def build(vocab_size: int = VOCAB_SIZE) -> PreTrainedTokenizerFast:
    letters = {byte: letter for letter, byte in byte_alphabet().items()}
    pieces = ("".join(letters[byte] for byte in piece) for piece in _pieces(word_count(vocab_size)))
    vocab = {token: number for number, token in enumerate(CONTROL_TOKENS)}
    while len(vocab) < vocab_size:
        vocab.setdefault(next(pieces), len(vocab))
    # With no merges, a chunk of text is one token if the vocabulary has it, and single bytes if not.
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    chunks = Regex(r" ?w\d+| ?\p{L}+|\d{1,3}| ?[^\s\p{L}\d]+|\s+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(chunks, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=BEGIN, eos_token=END, chat_template=CHAT_TEMPLATE
    )


def save(folder: str | Path, vocab_size: int = VOCAB_SIZE) -> None:
    """Write the files that `AutoTokenizer.from_pretrained(folder)` reads."""
    build(vocab_size).save_pretrained(folder)


def _pieces(words: int) -> Iterator[bytes]:
    """Tokens without end, the essential ones first."""
    yield from (bytes([byte]) for byte in range(256))
    for word in range(words):
        yield from (f"w{word}".encode(), f" w{word}".encode())
    marks = [
        '"',
        '{"',
        '":',
        '":"',
        '",',
        '","',
        '"}',
        '"]',
        '["',
        '":[',
        '":{"',
        "},",
        "],",
        "}}",
        "}]",
        '."',
    ]
    names = ["true", "false", "null", "name", "age", "id", "tags", "text", "type", "value", "é", "世界"]
    texts = itertools.chain(
        (space + text for text in marks + names for space in ("", " ")),
        (mark + "\n" for mark in marks),
        ["\n\n", "  ", "    ", "\\n", '\\"'],
        map(str, range(1000)),
        map("".join, itertools.product('{}[]":,.-', repeat=3)),
    )
    yield from (text.encode() for text in texts)
    syllables = [first + vowel for first in string.ascii_lowercase for vowel in "aeiou"]
    for length in itertools.count(1):
        for parts in itertools.product(syllables, repeat=length):
            yield from ("".join(parts).encode(), (" " + "".join(parts)).encode())
