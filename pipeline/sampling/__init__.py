"""From logits to answers: the options, the draw on the device, JSON Schema masks and stop strings."""
