"""The KV cache: codecs, pages, and attention over them. It knows nothing of stages or configuration."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.kv.standalone import make_cache

__all__ = ["make_cache"]


def __getattr__(name: str) -> Any:
    """The command checks widths before it loads MLX, so the cache itself is imported on first use."""
    if name in __all__:
        from pipeline.kv import standalone

        return getattr(standalone, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
