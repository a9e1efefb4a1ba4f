# Text and images, 4-bit weights.
path: mlx-community/Qwen3.5-27B-4bit
