# Text and images, 4-bit weights.
path: mlx-community/Qwen3.5-4B-4bit
