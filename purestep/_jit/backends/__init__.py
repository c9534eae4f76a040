"""How each kind of device compiles and runs a trace.

A back end is a function of a `Job` that returns a `Run` of the graph's inputs and dynamic sizes.

Read ``job`` first, and then ``cpu`` or ``cuda``. ``verifying`` wraps either in the trace's checks.

- For a CPU: ``cpu_formulas`` has faster forms of some operators, ``buffer_pool`` keeps a small
  graph's memory between calls, and ``one_thread`` keeps a tiny one on one core.
- For CUDA: ``host_split`` takes the host's counters out of the graph, ``cuda_graph`` records and
  replays the rest, and ``cuda_pool`` has the recordings' memory.
"""
