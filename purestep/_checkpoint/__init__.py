"""Snapshot, write, read, migrate."""
