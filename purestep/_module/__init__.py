"""A user's module as a pure function of a state's tensors."""
