# Text and images. It makes up to 17 tiles of a photo, and one with images.max_side=512.
path: HuggingFaceTB/SmolVLM-256M-Instruct
