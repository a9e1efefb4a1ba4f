"""The folder of a run: its files, their lines, and resuming from them."""
