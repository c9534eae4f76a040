"""The package's one lock."""

import threading

LOCK = threading.RLock()
"""Held while code borrows what all threads share: a module, the global generators or the compiler.

With one lock there is no order to get wrong.
"""


class Turn:
    """The use of some memory that only saves time. A thread that misses it goes on without."""

    def __init__(self) -> None:
        self._token = [True]

    def take(self) -> bool:
        try:
            return self._token.pop()  # atomic
        except IndexError:
            return False

    def give_back(self) -> None:
        self._token.append(True)
