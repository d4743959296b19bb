"""The command line, batch runs with papermill, and a notebook's `run`."""
