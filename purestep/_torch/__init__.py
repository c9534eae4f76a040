"""Every use of torch's private API. A new torch release can break this folder and no other."""

# A file for each part of torch. Callers use their names as _torch.<name>.
from purestep._torch.releases import explain_if_missing as explain_if_missing

try:
    from purestep._torch.autograd import *  # noqa: F403
    from purestep._torch.collectives import *  # noqa: F403
    from purestep._torch.compiler import *  # noqa: F403
    from purestep._torch.cuda import *  # noqa: F403
    from purestep._torch.dispatch import *  # noqa: F403
    from purestep._torch.kernels import *  # noqa: F403
    from purestep._torch.modules import *  # noqa: F403
    from purestep._torch.profiling import *  # noqa: F403
    from purestep._torch.sizes import *  # noqa: F403
    from purestep._torch.swapping import *  # noqa: F403
    from purestep._torch.threads import *  # noqa: F403
except (AttributeError, ImportError) as error:
    explain_if_missing(error)
    raise
