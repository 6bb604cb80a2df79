"""fc from its definition, in float64, without BLAS and without flattening the input."""

import numpy as np


def fc(input, w, bias=None, in_num_col_dims=1, activation_type="", use_mkldnn=None):
    input, w = np.asarray(input, np.float64), np.asarray(w, np.float64)
    axes, column = list(range(input.ndim)), input.ndim
    kept, summed = axes[:in_num_col_dims], axes[in_num_col_dims:]
    weights = w.reshape(*input.shape[in_num_col_dims:], w.shape[1])
    out = np.einsum(input, axes, weights, [*summed, column], [*kept, column])
    if bias is not None:
        out = out + np.asarray(bias, np.float64).ravel()
    return np.maximum(out, 0) if activation_type == "relu" else out
