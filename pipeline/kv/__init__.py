"""The KV cache: codecs, pages, and attention over them. It knows nothing of stages or configuration."""
