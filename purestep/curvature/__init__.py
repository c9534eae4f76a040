"""Second-order methods, as values for ``make_step(grads=...)``.

All but `newton` keep a curvature, and refresh it on updates t with t < ``warmup`` or
(t − ``warmup``) % ``every`` == 0.
"""

# In the order in which to read them:
#   _method: What the methods share. A subclass gives the formulas for one layer.
#   _layers, _fisher: What flows through a layer, and the terms of the Fisher matrix.
#   _kfac, and a file for each other method. _linalg and _conjugate have their algebra.

from purestep.curvature._ekfac import ekfac
from purestep.curvature._kbfgs import kbfgs
from purestep.curvature._kfac import kfac
from purestep.curvature._natural_gradient import natural_gradient
from purestep.curvature._newton import newton
from purestep.curvature._psgd import psgd
from purestep.curvature._seng import seng
from purestep.curvature._shampoo import shampoo

__all__ = ["ekfac", "kbfgs", "kfac", "natural_gradient", "newton", "psgd", "seng", "shampoo"]
