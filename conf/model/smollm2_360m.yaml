# Text. A quick start.
path: HuggingFaceTB/SmolLM2-360M-Instruct
