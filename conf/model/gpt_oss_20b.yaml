# Text, 4-bit experts. It always thinks before it answers.
path: mlx-community/gpt-oss-20b-MXFP4-Q8
