"""`jit`: a trace, passes over it, and a back end for each device."""
