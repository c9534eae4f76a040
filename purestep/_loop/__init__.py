"""`fit`, `evaluate` and `predict`: the thin loops around a step.

To follow `fit`, read in this order:

1. ``fit``: checks the arguments, and builds the loop.
2. ``resuming``: chooses between the caller's state and the run's checkpoint.
3. ``loop``: the order of the work. After each step come hooks, logs, validation and a checkpoint.

The loop calls these parts, and none of them calls it back:

- ``progress``: the run's counters and its history.
- ``feed``: the batches. ``position`` is the dataloader state that finds a place in them again.
- ``user_hooks``: calls the user's hooks.
- ``step_metrics``: reads the steps' metrics, with ``block``, ``tally``, ``timing`` and
  ``divergence``.
- ``logs``: writes to one logger. ``config`` records the run's settings.
- ``validation``: evaluates the held-out sets.
- ``saving``: checkpoints, with the ``state_dicts`` of hooks and loggers.
- ``signals``: holds Ctrl-C and SIGTERM back until the run is saved.
- ``ranks``: what several processes must check and tell each other.

``evaluate`` has the one pass over some data that ``validation`` and ``predict`` share.
"""
