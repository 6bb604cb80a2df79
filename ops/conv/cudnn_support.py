"""The cards on which cuDNN can convolve. Past these limits it gives errors that do not name the cause."""

import numpy as np

from optest import Unsupported

# Compute capabilities, as major * 10 + minor.
_TURING, _AMPERE = 75, 80
_FIRST_VERSION_TO_NEED_TURING = (9, 11)


def require_card(capability: int, version: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise `Unsupported` unless this version of cuDNN has convolutions in `dtype` for such a card."""
    if dtype.name == "bfloat16" and capability < _AMPERE:
        subject, needed = "A cuDNN convolution in bfloat16", _AMPERE
    elif version >= _FIRST_VERSION_TO_NEED_TURING and capability < _TURING:
        subject, needed = f"cuDNN {'.'.join(map(str, version))}", _TURING
    else:
        return
    raise Unsupported(
        f"{subject} needs compute capability {needed / 10} or later, but this card has {capability / 10}. "
        "Pass use_cudnn=False to run the convolution without cuDNN."
    )
