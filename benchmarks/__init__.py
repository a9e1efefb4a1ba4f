"""Speed, memory and fidelity beside the peers. Run `python -m benchmarks --help`."""
