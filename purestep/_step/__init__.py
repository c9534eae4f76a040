"""The step: a model and a loss as a pure function of the state."""
