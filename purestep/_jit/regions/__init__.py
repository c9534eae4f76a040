"""Cutting a large graph into regions, so that each distinct one is compiled once.

A transformer's blocks are one region, called for each layer. The update of a parameter is one,
called for each tensor. The forward and backward passes are the same regions in every kind of call.
"""
