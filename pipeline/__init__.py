"""Offline batch inference on MLX."""

from pipeline import runtime

runtime.prepare()
