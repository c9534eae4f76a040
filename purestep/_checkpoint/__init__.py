"""Writing, reading and migrating checkpoints, and matching one state to another.

To follow a save: ``checkpoint``, then ``parts`` for what each rank writes, ``storage`` for the
folder and its manifest, and ``tensor_file`` for the bytes. ``codec`` stores what is no tensor.

To follow a load:

1. ``loading``: the entry.
2. ``checkpoint`` and ``storage``: find the folder, check it, and list its tensors, still unread.
3. ``migration``: brings an earlier format up to date.
4. ``resharding``: shows each tensor as this rank's shard, through ``chunks`` and ``moments``.
5. ``matching``: decides what still applies, if the state differs. ``optimizers`` does so for the
   optimizer's state, and ``differences`` words the result.
6. ``parts``: fills the state, with ``frozen`` weights and the model's carried ``attributes``.

A run's folder is ``run_directory``. It has ``locks``, writes a ``snapshot`` in the ``background``,
keeps its frozen weights once in a ``store``, and its growing history in ``segments``. ``best`` is
the folder of `KeepBest`, and ``handover`` copies a caller's state before it is overwritten.
"""
