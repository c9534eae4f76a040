"""Functions from steps to steps."""
