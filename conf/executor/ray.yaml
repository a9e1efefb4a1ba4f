# The stages between load and write run on Ray workers, each with a model of its own.
name: ray
workers: null  # null is one for each GPU or, with no GPU, for each machine
address: null  # a cluster's host:port, or auto; null starts an instance on this machine
