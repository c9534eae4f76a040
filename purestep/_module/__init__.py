"""Using an ordinary ``nn.Module`` as a pure function of a state.

Read in this order:

1. ``layout``: where a module keeps its parameters and buffers.
2. ``functional_call``: runs the module once with a state's tensors, and collects what it wrote.
3. ``copies``: those tensors, under the module's own objects. ``lazy_copy`` is for frozen weights,
   and ``quantized`` for weights that are made of several tensors.
4. ``lock``: the package's one lock, and the undo stack that leaves the module as it was.
   ``generators`` seeds the global generators under it.
5. ``attributes``: what a model changes in itself is state too. ``snapshot`` finds the places,
   ``packing`` makes data of the values, and ``hooks`` follows hooks that a call installs.
6. ``export``: `to_module`.

Each of the rest keeps one habit of real models right: ``modes`` and ``own_train`` (train and eval),
``edits`` (writes between steps), ``lookups`` (sparse gradients), ``plain_layers`` (layers under
vmap), ``gathering`` (sharded weights), ``donated`` (``init(donate=True)``) and ``rope``.
"""
