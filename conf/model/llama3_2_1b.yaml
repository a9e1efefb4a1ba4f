# Text, 4-bit weights.
path: mlx-community/Llama-3.2-1B-Instruct-4bit
