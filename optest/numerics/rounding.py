"""Simulated rounding: what each kind of step of a reference does to its result. Every tracer uses it."""

import math
import random
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from .arrays import (
    PERIOD,
    Array,
    beside,
    blockwise,
    cast,
    dtype_of,
    finite_or,
    namespace,
    repeated,
    sample,
    size_of,
)
from .bulky import spare
from .dtypes import FLOAT32, unit_roundoff
from .noise import noise_pattern, scaled
from .scalars import as_setting


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Steps go by the names that NumPy, torch's ATen and JAX's primitives give them. Any other is arithmetic.
VIEWS = _names("getitem reshape transpose T mT swapaxes moveaxis squeeze expand_dims ravel broadcast_in_dim")
MOVES = VIEWS | _names("""
    setitem copy copy_p clone to_copy astype convert_element_type asarray asanyarray array ascontiguousarray
    contiguous view unsafe_view flatten broadcast_to broadcast_arrays atleast_1d atleast_2d real imag conj
    conjugate complex cat concatenate stack hstack vstack dstack split array_split unstack split_with_sizes
    index unsafe_index index_select index_copy index_fill index_put gather take take_along_axis put_along_axis
    scatter slice dynamic_slice dynamic_update_slice slice_scatter select_scatter select_backward
    slice_backward diagonal_backward embedding where select select_n masked_fill masked_select masked_scatter
    flip rev roll pad constant_pad_nd repeat tile repeat_interleave tril triu diag diagonal diag_embed im2col
    sliding_window_view as_strided neg negative pos positive abs absolute fabs copysign nan_to_num relu
    stop_gradient lift_fresh_copy fill zero scalar_tensor arange iota eye tri zeros ones empty full
    zeros_like ones_like empty_like full_like empty_strided new_zeros new_ones new_empty new_full
    new_empty_strided nll_loss_backward""")
CHOICES = _names("""
    eq ne lt le gt ge equal not_equal less less_equal greater greater_equal eq_to lt_to le_to
    sign sgn heaviside
    max min amax amin aminmax reduce_max reduce_min maximum minimum fmax fmin cummax cummin argmax argmin
    clip clamp clamp_min clamp_max hardtanh threshold hardtanh_backward threshold_backward
    sort argsort topk top_k partition argpartition kthvalue mode median searchsorted bucketize
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d reduce_window_max
    floor ceil round rint around trunc""")
"""They round nothing, and an input that reaches them directly is exact: the kernel sees the same ties."""
_MAKE_WHOLE = _names("floor ceil round rint around trunc sign sgn")
_EQUALITIES = _names("eq ne equal not_equal eq_to")
_PERIODIC = _names("sin cos tan")
"""An angle that the kernel is given is exact too, however large."""
_LOGARITHMS = _names("log log2 logsumexp log_softmax logaddexp logcumsumexp")
_MAXIMA = _names("max amax reduce_max")
_RESAMPLING = re.compile(r"upsample_(bi|tri|linear)|grid_sampler")
_ADDITIONS = _names("add sub subtract add_any")
_DIVISIONS = _names("div truediv divide true_divide")
_KEEP_WHOLE = _ADDITIONS | _names("rsub mul multiply")
_SUMS = _names("""
    sum nansum mean average reduce_sum var std var_mean norm linalg_vector_norm trace bincount
    index_put_add
    index_add scatter_add scatter-add scatter_reduce embedding_dense_backward nll_loss_forward""")
_SCANS = _names("cumsum cumprod logcumsumexp cumlogsumexp prod reduce_prod")
PRODUCTS = _names("""
    mm bmm mv addmm baddbmm addmv matmul dot vdot inner einsum tensordot dot_general
    convolve correlate convolution convolution_backward conv_general_dilated""")

_FACTORISATIONS = re.compile(r"(linalg_)?(svd|svdvals|eig|eigh|eigvals|eigvalsh|qr|geqrf|lstsq|pinv)$")
"""The best algorithms solve a problem that is a few roundings of the whole matrix away, in every element."""
HALF_FROM = 2.0**-12
"""A step error this large is that of a half type."""
_SINGLE = unit_roundoff(FLOAT32)
_LEAST_NORMAL = 2.0**-126
_FINE_ROUNDINGS = 4
"""Of float32, in each step towards an angle or a table, which a kernel may take with a fast `pow`."""
_TERMS_PER_TRUNCATION, _MOST_TRUNCATIONS = 16, 4096
"""A matrix unit adds this many products at once, and truncates the total. A longer sum is split up."""
_LEAST_ROW = 8
_ROW_CANCELS = 8
"""Where a factor has an offset, a whole row of a product may be this many times smaller than its terms."""
_TREE_ROUNDINGS = 2
"""A parallel scan rounds its partial sums at each level of a tree."""
_MANY_ZEROS = 1 / 4
"""With a smaller share of zeros, finding them is not worth its passes."""
_HIDDEN_ROUNDINGS = 2
"""For all the steps of a function that no tracer sees into: four, added in quadrature."""


class Origin(IntEnum):
    """Where a value comes from. A step's results have the greatest of its operands' origins."""

    CONSTANT = 0
    FINE = 1
    """Integers, and inputs of a finer type than the rest. Like constants, they are worked on in float32."""
    WHOLE = 2
    """Float inputs that hold whole numbers, as masks and labels do. They are not moved."""
    INPUT = 3


def result_origin(name: str, origin: Origin) -> Origin:
    """Of a step's float results. What is added to a whole number must not fall just short of the next."""
    return min(origin, Origin.WHOLE) if name in _MAKE_WHOLE else origin


@dataclass(frozen=True)
class Rounding:
    """One simulated run."""

    unit: float
    """The largest relative movement of a step's result."""
    seed: int
    subnormal_step: float = 0.0
    """The least movement of a value that is not zero, for a type whose range ends early."""
    by_value: bool = False
    """Movements follow from the values, as real ones do, so a value that stays put keeps its error."""
    keeps_unit_range: bool = False
    """No value passes 1, as a rounded probability or cosine cannot. It costs several passes a step."""
    exact_choices: bool = True
    """False where the expected values may come from other inputs than the kernel's: unrounded ones."""
    regroups: bool = False
    """Each use of a matrix product gets it rounded afresh, by the size of its terms. So does a kernel that
    reaches it by another route, as flash attention does through its rounded output."""
    fixed_maxima: bool = False
    """In differences, a maximum stays put. Taken off its own element, it cancels what a backward rounds."""
    flushes: bool = False
    """A step's result below float32's normal range becomes zero, as it may in a kernel."""
    spares_exact: bool = False
    """The inputs do not move, and nor does any value that float32 holds."""
    traced: bool = True
    """Otherwise only the inputs and the results move."""


class Run:
    """Applies a `Rounding` to the steps of one call, in order.

    Calls for finite differences share a `tape`, which the first fills. In the others, each step's change from
    the first call is rounded too, as the steps of a backward are. Calls with the same arguments share
    `sparse`, which remembers the operands that hold many zeros, since each look at a device is a wait.
    """

    def __init__(
        self, rounding: Rounding, tape: list[Array] | None = None, sparse: dict[Any, bool] | None = None
    ) -> None:
        self.rounding, self._random = rounding, random.Random(rounding.seed)
        self._tape, self._earlier = tape, iter(list(tape)) if tape else None
        self._settings = random.Random(~rounding.seed)
        self._sparse = {} if sparse is None else sparse
        self.steps = self.elements = 0
        self.rounds = False
        """Whether any step has done arithmetic on the inputs."""
        self.found_coordinates = False
        """Whether a value that follows the inputs was cut to the whole number below it."""
        self.found_equality = False
        self.escaped = False
        """Whether such a value left the tracer's sight, as a Python number or a plain array."""

    def setting(self, value: Any) -> Any:
        """An attribute or a constant input. Beside half precision, its rounding is too small to matter."""
        return as_setting(value, self._settings) if _SINGLE <= self.rounding.unit < HALF_FROM else value

    def count(self, results: Sequence[Array]) -> None:
        """Every step but a view tells what it made."""
        self.steps, self.elements = self.steps + 1, self.elements + sum(map(size_of, results))

    def input(self, array: Array, keeps_ties: bool = False) -> Array:
        """A copy, moved because a kernel may scale or regroup its inputs where the reference does not."""
        copy, unit = cast(array, dtype_of(array), copy=True), self.rounding.unit
        if keeps_ties and unit >= _SINGLE and self._tape is None and not self.rounding.by_value:
            return copy * (1 + unit * self._wave(cast(abs(copy), FLOAT32), unit, dtype_of(abs(copy))))
        return (
            copy
            if self.rounding.by_value or self.rounding.spares_exact
            else self._moved(copy, self.rounding.unit)
        )

    def hidden(self, result: Array) -> Array:
        """The result of a whole function that escaped its tracer."""
        amount = _HIDDEN_ROUNDINGS * self.rounding.unit
        moved = self._moved(cast(result, dtype_of(result), copy=True), amount)
        if not self.escaped or self._tape is not None or self.rounding.by_value or not size_of(result):
            return moved
        # Small elements may have cancelled out of sight, from terms as large as the usual result.
        usual = float(np.median(finite_or(np.abs(sample(result)), 0)))
        return moved + amount * usual * self._noise(result) * (result != 0)

    def wants_exact(self, name: str, origins: Sequence[Origin]) -> bool:
        """Whether this step takes the inputs as they were before they moved. Every step asks."""
        self.found_coordinates |= name == "floor" and Origin.INPUT in origins
        # A test against a constant, as of a maximum against infinity, is not broken by rounding.
        self.found_equality |= name in _EQUALITIES and list(origins).count(Origin.INPUT) > 1
        return self.rounding.exact_choices and (name in CHOICES or name in _PERIODIC)

    def factor(self, value: Any, origin: Origin, step_origin: Origin) -> Any:
        """An operand of a step. By value, a constant that meets the inputs is rounded to their type."""
        if (
            not self.rounding.by_value
            or origin >= Origin.WHOLE
            or step_origin < Origin.WHOLE
            or self.rounding.unit < HALF_FROM
        ):
            return value
        xp = namespace(value)
        mantissa = xp.frexp(value)[0]
        rounded = xp.where(
            xp.isfinite(value) & (value != 0),
            value / mantissa * xp.round(mantissa / self.rounding.unit) * self.rounding.unit,
            value,
        )
        return float(rounded) if isinstance(value, float) else rounded

    def is_product(self, name: str, origins: Sequence[Origin], of_a_product: bool) -> bool:
        """Whether a step's result is one to regroup. A product stays one when it is scaled or masked."""
        inputs = sum(origin is Origin.INPUT for origin in origins)
        kept = of_a_product and inputs == 1 and (name in MOVES or name in ("mul", "div"))
        return self.rounding.regroups and ((name in PRODUCTS and inputs > 0) or kept)

    def regrouped(self, product: Array) -> Array:
        """The size of its row stands for that of each element's terms."""
        sizes = abs(finite_or(product, 0))
        usual = sizes.mean()
        if product.ndim and product.shape[-1] >= _LEAST_ROW:
            row, xp = sizes.mean(-1)[..., None], namespace(product)
            usual = xp.maximum(row, xp.minimum(usual, _ROW_CANCELS * row))
            # A total over the row, reached by another route, is out alike for all its elements.
            product = product + self.rounding.unit * usual * self._noise(row)
        return product + self.rounding.unit * usual * self._noise(product)

    def rounded(
        self,
        name: str,
        origin: Origin,
        operands: Sequence[Array],
        results: Sequence[Array],
        again: Callable[[Sequence[Array]], Sequence[Array]] | None = None,
    ) -> Sequence[Array]:
        """A step's float results, which may be overwritten. `again` repeats it on other float operands."""
        if self.rounding.fixed_maxima and name in _MAXIMA:
            return [cast(self._base(result), dtype_of(result), copy=True) for result in results]
        if name in MOVES or name in CHOICES or not results:
            return results
        unit, self.rounds = self.rounding.unit, self.rounds or origin >= Origin.WHOLE
        if origin < Origin.WHOLE:
            unit = min(unit, _FINE_ROUNDINGS * _SINGLE)
        elif unit >= _SINGLE and (drift := _drift(name, operands, results, unit)) > unit:
            unit = drift
            if again and not self.rounding.by_value:
                # A total that cancels to nothing has drifted with its terms.
                results = again([self._moved(cast(x, dtype_of(x), copy=True), drift) for x in operands])
        elif name == "cumsum" and origin is Origin.INPUT and again and not self.rounding.by_value:
            results = again(
                [self._moved(cast(x, dtype_of(x), copy=True), _TREE_ROUNDINGS * unit) for x in operands]
            )
        elif _FACTORISATIONS.match(name) and again and not self.rounding.by_value:
            results = again([x + unit * _largest(x) * self._noise(x) if x.ndim > 1 else x for x in operands])
        elif origin is Origin.WHOLE and again and operands and name not in _KEEP_WHOLE | _PERIODIC:
            # Beyond masks and counts, whole numbers are inputs like any others.
            results = again([self.input(x) for x in operands])
        least = self.rounding.subnormal_step if origin >= Origin.WHOLE else 0.0
        rounded = []
        for result in results:
            exact = self._base(self._exact_elements(name, origin, operands, result, unit))
            if self.rounding.spares_exact:
                exact = _exact_in_float32(name, operands, result)
            if name == "log_softmax":
                # Where no tracer opens it, it still holds the logarithm of a rounded total.
                result = result + unit * self._noise(result)
            if _FACTORISATIONS.match(name) and result.ndim > 1:
                result = result + unit * _largest(result) * self._noise(result)
            if _RESAMPLING.match(name) and size_of(result):
                # Its weights and coordinates are not seen, and their error goes with the contrast.
                length = max(length for x in (*operands, result) for length in x.shape[-2:])
                amount = max(_HIDDEN_ROUNDINGS * unit, min(unit, _SINGLE) * length)
                result = result + amount * abs(result).mean() * self._noise(result)
            moved = self._moved(
                result if exact is None else cast(result, dtype_of(result), copy=True),
                unit,
                least,
                name in _LOGARITHMS,
            )
            if self.rounding.flushes and self._tape is None:
                moved = moved * (abs(moved) >= _LEAST_NORMAL)
            rounded.append(moved if exact is None else namespace(result).where(exact, result, moved))
        return rounded

    def _exact_elements(
        self, name: str, origin: Origin, operands: Sequence[Array], result: Array, unit: float
    ) -> Array:
        """Flags for the elements that no kernel would round, or None."""
        if origin < Origin.WHOLE or (origin is Origin.WHOLE and name in _KEEP_WHOLE):
            # Sizes, positions and masks.
            whole = result.real == namespace(result).round(result.real)
            return whole if origin < Origin.WHOLE else whole & (abs(result) * unit <= 1)
        if name in _ADDITIONS:
            # Adding zero is how the gradients of slices are put together.
            zeros = [x == 0 for k, x in enumerate(operands) if self._has_many_zeros(k, x)]
            return zeros[0] | zeros[-1] if zeros else None
        return None

    def _has_many_zeros(self, k: int, operand: Array) -> bool:
        if (key := (self.steps, k, *operand.shape)) not in self._sparse:
            self._sparse[key] = bool(size_of(operand) and np.mean(sample(operand) == 0) > _MANY_ZEROS)
        return self._sparse[key]

    def _moved(self, values: Array, amount: float, least: float = 0.0, logarithm: bool = False) -> Array:
        if self._tape is None and not (least or self.rounding.by_value or self.rounding.keeps_unit_range):
            return scaled(values, amount, self._random.randrange(PERIOD), amount == self.rounding.unit)
        move = partial(self._moved_with_care, amount, least, logarithm)
        return blockwise(move, values, self._base(values), spare=spare(values))

    def _moved_with_care(
        self, amount: float, least: float, logarithm: bool, values: Array, base: Array
    ) -> Array:
        xp, rounding = namespace(values), self.rounding
        noise = self._noise_for(base, amount)
        change = amount * noise * base
        if least:
            change = xp.where((abs(base) * amount < least) & (base != 0), least * noise, change)
        if rounding.keeps_unit_range:
            change = xp.where((abs(base) <= 1) & (abs(base + change) > 1), 0, change)
        if self._tape is not None:
            # A backward may rebuild a total from its rounded logarithm.
            slope = amount * xp.clip(abs(base), 1, None) if logarithm else amount
            change += slope * self._noise_for(base, amount) * (values - base)
        return cast(values + finite_or(change, 0), dtype_of(values))

    def _noise_for(self, base: Array, amount: float) -> Array:
        return (
            self._wave(abs(base), amount, dtype_of(abs(base)))
            if self.rounding.by_value
            else self._noise(base)
        )

    def _wave(self, sizes: Array, amount: float, dtype: np.dtype) -> Array:
        """Noise that follows from the value, and repeats about as often as a rounding error does."""
        xp = namespace(sizes)
        phase = math.pi / amount * xp.log(finite_or(cast(sizes, dtype), 1) + 1e-37) + self._random.uniform(
            0, 2 * math.pi
        )
        return xp.sin(phase) * math.sqrt(2 / 3)  # The mean square of uniform noise.

    def _base(self, values: Array) -> Array:
        """What the first call on the tape had here. Noise that followed the others would swamp them."""
        if self._earlier is not None:
            earlier = next(self._earlier, values)
            return earlier if earlier is None or values is None or earlier.shape == values.shape else values
        if self._tape is not None:
            self._tape.append(None if values is None else cast(values, dtype_of(values), copy=True))
        return values

    def _pattern(self, like: Array) -> Array:
        return noise_pattern(like, self._random.randrange(PERIOD))

    def _noise(self, like: Array) -> Array:
        return repeated(self._pattern(like), like.shape)


active_run: ContextVar[Run | None] = ContextVar("active_run", default=None)


def _drift(name: str, operands: Sequence[Array], results: Sequence[Array], unit: float) -> float:
    """How far a float32 accumulator may stray over a long reduction."""
    if not operands or not (name in _SUMS or name in _SCANS or name in PRODUCTS):
        return 0.0
    terms = max(map(size_of, operands)) / max(1, min(map(size_of, results)))
    if name not in _SUMS:
        lengths = {length for operand in operands for length in operand.shape}
        terms = max(terms, 1, *(lengths - set(results[0].shape) or lengths))
    truncations = min(terms / _TERMS_PER_TRUNCATION, _MOST_TRUNCATIONS) if name in PRODUCTS else 0
    # Equal terms round the same way at every addition, so their errors do not cancel.
    biased = _SINGLE / 4 * min(terms, _MOST_TRUNCATIONS)
    is_biased = biased > max(unit, sum_drift(terms)) and all(_is_constant(x, unit) for x in operands)
    return max(sum_drift(terms), _SINGLE * truncations, biased * is_biased)


def _exact_in_float32(name: str, operands: Sequence[Array], result: Array) -> Array:
    xp, exact = namespace(result), result.real == cast(result.real, FLOAT32)
    if name in _DIVISIONS and operands and dtype_of(result).kind != "c":
        # A kernel may multiply by the reciprocal, which only that of a power of two survives.
        exact = exact & (abs(xp.frexp(result)[0]) == abs(xp.frexp(beside(operands[0], result))[0]))
    return exact


def _largest(matrices: Array) -> Array:
    """Of each matrix on the last two axes."""
    xp, sizes = namespace(matrices), abs(finite_or(matrices, 0))
    return xp.amax(sizes, (-2, -1))[..., None, None] if size_of(matrices) else sizes


def _is_constant(values: Array, unit: float) -> bool:
    """But for the simulated rounding of a few steps."""
    sizes = np.abs(sample(values))
    return bool(sizes.size and np.ptp(sizes) <= 16 * unit * sizes.max())


def sum_drift(terms: Any) -> Any:
    """The same for a sum of so many terms, added one by one."""
    return 2 * _SINGLE * terms**0.5
