"""`model.weight_bits`: a model's weights, quantized to an average width without ever holding them all."""

FORMAT_VERSION = 1
"""Raise it with any change, calibration.txt included, that gives other weights for the same source and budget."""
