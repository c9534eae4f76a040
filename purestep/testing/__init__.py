"""Property tests for steps and optimizers. The strategies need the extra ``testing``."""

# Each check has a file. _laws has what they share, and _trees the assertions.

from purestep.testing._laws import LawViolation
from purestep.testing._parity import check_parity
from purestep.testing._step import check_step
from purestep.testing._strategies import batches_like, pytrees, splits
from purestep.testing._transform import check_transform
from purestep.testing._trees import assert_finite, assert_trees_close, assert_trees_equal

__all__ = [
    "LawViolation",
    "assert_finite",
    "assert_trees_close",
    "assert_trees_equal",
    "batches_like",
    "check_parity",
    "check_step",
    "check_transform",
    "pytrees",
    "splits",
]
