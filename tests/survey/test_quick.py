"""The few classes of the survey that always run. OPTEST_SURVEY=1 runs the rest."""

from .declaring import declare
from .torch_kernels import KERNELS

declare(globals(), "torch", {name: KERNELS[name] for name in ("gelu", "softmax", "huber")})
