"""`jit`: trace a function, rewrite the trace, and compile it for a device.

Every call goes through these, in this order:

1. ``jit``: the entry, which falls back to running eagerly.
2. ``arguments``: flattens the call, and makes its key.
3. ``programs``: finds the `Program` whose guards hold, or has one built.
4. ``executable``: runs the graph and builds the result, with ``donation`` and ``interrupts``.

A new `Program` is built by these:

5. ``program``: tries the traces from the most general on. ``conditions`` are its guards on sizes
   and arguments, and ``retrace`` those on Python values. ``recompiles`` says when to give up.
6. ``capture/``: runs the function on fake tensors, and gives a `Trace`.
7. ``passes/``: rewrite the trace, when it is captured and again for a back end. ``nodes`` answers
   their questions about it.
8. ``backends/``: compile it for a device, with ``rows/`` to leave out dead rows, ``regions/`` to
   cut a large graph, and ``compiler`` to call Inductor.

``costs`` counts a graph's FLOPs, and ``footprint`` its memory.
"""
