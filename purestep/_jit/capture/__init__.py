"""From a call of a function to a graph: it runs on fake tensors, and each operator is recorded.

Read in this order:

1. ``search``: traces with the real sizes and values, and then as generally as the code allows.
2. ``signature``: which dimensions and numbers are dynamic. ``shapes`` has the rule for that.
3. ``trace``: one run of the function, and the `Trace` that it gives.
4. ``recording``: sees each operator, and notes the guards.

A general trace leaves out ``unread`` parts of a batch, and takes ``numbers`` as inputs.
``transcript`` holds it to the first trace, and ``side_effects`` sorts what it changed around it.

``traceable`` and ``traceable_operators`` replace what a trace would miss, with ``recurrent``,
``higher_order``, ``fixed_shapes``, ``pointers`` and ``schedules``. ``checks`` has what a graph
assumes of its data, and ``causes`` words a refusal.
"""
