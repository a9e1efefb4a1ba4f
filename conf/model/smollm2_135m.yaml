# Text. Small enough to try a job on any CPU.
path: HuggingFaceTB/SmolLM2-135M-Instruct
