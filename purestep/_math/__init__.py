"""Mathematics that a step is made of: precision, averages and windows."""
