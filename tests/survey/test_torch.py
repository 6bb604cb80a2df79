"""PyTorch's operators, and their gradients by autograd."""

from .declaring import declare
from .torch_kernels import KERNELS, MEMBERS

FAULTS = []

declare(globals(), "torch", KERNELS, MEMBERS, FAULTS)
