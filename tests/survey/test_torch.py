"""PyTorch's operators, and their gradients by autograd. The faults are those of 2.13 on the CPU."""

from .declaring import Fault, declare
from .torch_kernels import KERNELS, MEMBERS

HALF_GRAD = "grad-cpu-*16"
FLOAT16_GRAD = "grad-cpu-float16"
FAULTS = [
    Fault("sign", "output-*", "NaN is lost: sign(nan) is 0."),
    Fault("erf", "output-cpu-bfloat16", "Small values are lost: erf(1e-7) is 0, not 1.13e-7."),
    Fault("sinc", "grad-*", "Cancellation: in float32 the slope at 1e-4 is -9e-4, not -3.3e-4."),
    Fault("hypot", "grad-*", "The gradient at (0, 0) is NaN, which is no subgradient."),
    Fault(
        "rsqrt",
        FLOAT16_GRAD,
        "Overflow inside: the slope at 6.1e-4 is -inf, not -33,200.",
        rare=True,
        inputs={"x": [6.1e-4] * 16},
    ),
    Fault(
        "power",
        "grad-cpu-bfloat16",
        "The exponent less one is rounded, which puts the slope at 0.004 out by 2%.",
        rare=True,
    ),
    Fault("asinh", FLOAT16_GRAD, "Overflow inside: the slope at 256 is 0, not 0.0039."),
    Fault("atan2", FLOAT16_GRAD, "Overflow inside: the slope in x at (1, 256) is 0, not 0.0039."),
    Fault(
        "power",
        FLOAT16_GRAD,
        "Overflow inside: the slope in x at (1e-5, 0.001) is inf, not 99.",
        rare=True,
        inputs={"x": [1e-5], "y": [0.001]},
    ),
    Fault("std", FLOAT16_GRAD, "Underflow inside: the gradient at [-3e4, 3e4] * 500 is 0.0018, not 0.001."),
    Fault(
        "std",
        "grad-cpu-bfloat16",
        "The mean is rounded: the gradient at [256, 258] is [0, 1.41], not [-0.71, 0.71].",
        rare=True,
    ),
    Fault("prod", FLOAT16_GRAD, "Underflow inside: the gradient at [1e-4, 1e-4] is 0, not 1e-4."),
    Fault(
        "cumprod",
        FLOAT16_GRAD,
        "Underflow inside: the last output's gradient at [1e-4, 1e-4] is 0.",
        rare=True,
        inputs={"x": [[6e-8, 0.4]]},
    ),
    Fault("logsumexp", FLOAT16_GRAD, "It reuses its rounded output, so each row is off by one factor."),
    Fault(
        "logsumexp", "grad-cpu-bfloat16", "The gradient at [256, 256] is [1, 1], not [0.5, 0.5].", rare=True
    ),
    Fault(
        "prod", "output-cpu-float16", "Overflow inside: the product of [300, 300, 0.01] is inf.", rare=True
    ),
    Fault(
        "logcumsumexp",
        HALF_GRAD,
        "In bfloat16 the gradient of the sum at [256, 256] is [2.72, 1], not [1.5, 0.5].",
    ),
    Fault("layer_norm", HALF_GRAD, "Narrow accumulator: in bfloat16, 512 rows give a bias gradient of 256."),
    Fault(
        "batch_norm",
        HALF_GRAD,
        "The mean is rounded: bfloat16 [256, 258] gives [0, 1.41], not [-1, 1].",
        rare=True,
    ),
    Fault(
        "binary_cross_entropy",
        "output-cpu-*",
        "Cancellation: in bfloat16, a logit of -10 with a target of 0.01 gives 0.125, not 0.1.",
    ),
    Fault(
        "attention",
        "grad-cpu-float32",
        "After manual_seed(0), with q, k, v = randn(3, 1, 1, 12, 8) and k + 2048, the flash kernel's "
        "first dq is -0.041. The math kernel's is 0.042, as in float64.",
        rare=True,
    ),
    Fault(
        "attention",
        FLOAT16_GRAD,
        "With scores near 1e5, the flash kernel's dv can be out by a quarter.",
        rare=True,
    ),
    Fault("take", HALF_GRAD, "Narrow accumulator: in bfloat16, a row taken 512 times has a gradient of 256."),
    Fault("index_add", "output-cpu-*16", "Narrow accumulator: in bfloat16, 512 rows of ones add up to 256."),
]

declare(globals(), "torch", KERNELS, MEMBERS, FAULTS)
