"""What a step tells and asks of whoever runs it, and how a trace learns what its code has read.

``context`` has the `Tracer`, through which a step runs eagerly, under `jit`, or for a check. A
trace draws ``keyed_random`` numbers, and calls Python as an ``opaque`` operator. ``costs`` adds up
what the steps have spent.

A compiled step must recompile when a Python value that it has read changes. For that, read:

1. ``following``: reports each line that runs during a trace.
2. ``watching``: finds the values that those lines mention.
3. ``guards``: checks on each call that they are the same. ``cells`` does so for containers, and
   gives the `Effect` of what the traced code has changed.
"""
