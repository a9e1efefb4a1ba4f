"""The sampling options of a run or a row, and their ranges."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop: tuple[str, ...] = ()
    seed: int = 0
    n: int = 1
    logprobs: int | None = None
    """How many alternatives to report beside each drawn token; None reports nothing."""
    ignore_eos: bool = False
    schema: str | None = None
    """The text of a JSON Schema."""

    def updated(self, changes: dict[str, Any]) -> "Sampling":
        """Apply options as a user typed them. Raises ValueError, naming an option that is unknown or out of range."""
        raise NotImplementedError
