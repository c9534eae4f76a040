"""Runnable examples: ``python -m purestep.examples.<name> --help``."""
