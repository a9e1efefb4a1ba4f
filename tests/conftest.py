import os

# The reference path is the kernels' yardstick, so on an NVIDIA GPU its float32 products must be whole float32.
os.environ["MLX_ENABLE_TF32"] = "0"
