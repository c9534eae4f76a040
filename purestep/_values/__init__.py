"""Values: trees, the state, meters and keys. Nothing here knows a model or an optimizer.

Read first:
    tree, state: Pytrees, and the one that holds a run.
    context, meters: What a loss may take, and what it may return.
    selection, randomness: Choosing without a wait for the device, and keys from seeds.

The parts of a state:
    transform_state, pending, carried: An optimizer's moments, accumulated gradients, and the
        attributes that a model has changed.
    ranks, placement: This process's place among several, and its shards.
    rows: The gradient of a sparse embedding.

Users' values:
    foreign, counting, plain: Their own containers, the examples in a batch, and settings as JSON.
    checks, globs, schedule_count: Their arguments, and the argument of their schedules.

Helpers: bundles (foreach kernels), checksums, host_copies, pickling, scalars and scratch.
"""
