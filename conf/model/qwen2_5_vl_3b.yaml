# Text and images, 4-bit weights.
path: mlx-community/Qwen2.5-VL-3B-Instruct-4bit
