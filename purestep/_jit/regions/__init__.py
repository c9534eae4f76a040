"""Cutting a large graph into regions, so that each distinct one is compiled once.

A transformer's blocks are one region, called for each layer. The update of a parameter is one,
called for each tensor. The forward and backward passes are the same regions in every kind of call.

Read in this order:

1. ``driver``: plans the regions, and writes the function that calls them in turn.
2. ``region``: copies some nodes into a graph of their own.
3. ``prepare``: passes that make regions equal.
4. ``repeats``: finds the layers in the forward and the backward pass.
5. ``recompute``: decides what the backward pass computes again.
6. ``update`` and ``chains``: group the work on all parameters into a few kernels.
"""
