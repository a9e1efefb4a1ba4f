"""`-m`: a job for each combination of the listed values, each in its own folder under `output`, and their report."""
