# Text, 4-bit weights.
path: mlx-community/Qwen3-4B-Instruct-2507-4bit
