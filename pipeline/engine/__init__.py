"""The engine behind prefill and decode. Planning and page accounting hold no tensors; a runner holds them all."""
