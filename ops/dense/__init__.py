"""fc, the fully connected operator."""

from typing import Any

from optest import ArraySpec, Slot, register_kernel, register_operator

from .geometry import ATTRS, DTYPES, Array, fc_geometry
from .kernel import fc, fc_grad

__all__ = ["fc", "fc_grad"]


def _infer(input: Array, w: Array, bias: Array | None, **attrs: Any) -> list[ArraySpec]:
    geometry = fc_geometry(input, w, bias, **attrs)
    return [ArraySpec(geometry.output_shape, geometry.dtype)]


register_operator(
    "fc", inputs=["Input", "W", Slot("Bias", optional=True)], outputs=["Out"], attrs=ATTRS, infer=_infer
)
for _place in ("cpu", "cuda"):
    register_kernel("fc", place=_place, dtypes=DTYPES, forward=fc, backward=fc_grad)
