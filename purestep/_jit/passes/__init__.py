"""Rewrites of a trace."""
