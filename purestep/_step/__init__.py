"""The stages of an update, and `make_step`, which composes them.

Read in this order:

1. ``step``: `make_step`. Its functions ``update`` and ``settle`` are the whole step.
2. ``stages``: each stage, in the order in which they run. ``results`` has what passes between them.
3. ``plan``: one objective's settings, its part of a state, and the first state.
4. ``gradient``: the forward and the backward pass. ``loss`` calls the user's function,
   ``weighing`` finds what its mean has counted, and ``autodiff`` calls autograd.
5. ``evaluation``: the same pass without gradients.

The options of `make_step` are ``phases``, ``precision``, ``ema``, ``after_update`` and ``makers``,
of which ``per_example`` is one. ``draws`` gives them random numbers. ``unused`` and
``external_leaves`` name the parameters that would silently go untrained.
"""
