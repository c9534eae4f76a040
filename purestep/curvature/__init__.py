"""Second-order methods, as values for ``make_step(grads=...)``.

Each refreshes its curvature on updates t with t < ``warmup`` or (t − ``warmup``) % ``every`` == 0.
"""

from purestep.curvature._kbfgs import kbfgs
from purestep.curvature._kfac import kfac
from purestep.curvature._psgd import psgd
from purestep.curvature._seng import seng
from purestep.curvature._shampoo import shampoo

__all__ = ["kbfgs", "kfac", "psgd", "seng", "shampoo"]
