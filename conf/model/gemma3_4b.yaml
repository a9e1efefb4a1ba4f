# Text and images, 4-bit weights.
path: mlx-community/gemma-3-4b-it-4bit
