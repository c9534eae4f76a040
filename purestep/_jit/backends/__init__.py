"""How each kind of device compiles and runs a trace.

A back end is a function of a `Job` that returns a `Run` of the graph's inputs and free sizes.
"""
