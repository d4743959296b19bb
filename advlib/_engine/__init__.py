"""Running a stranger's module safely and fast: batching, precision, folding, devices."""
