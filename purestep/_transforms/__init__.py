"""Functions from steps to steps: `scan` takes many batches, and `vmap` a population of states."""
