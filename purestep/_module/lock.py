"""The package's one lock."""

import threading

LOCK = threading.RLock()
"""Held while code borrows what all threads share: a module, the global generators, the compiler,
or the work memory of a GPU's graphs. With one lock there is no order to get wrong.
"""
