"""Cases with one size past 2^16, where a grid's second and third axes end, and the others tiny."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...calls.routine import Routine
from ...inputs.space import Draft
from ...numerics.arrays import Values
from ...numerics.errors import tolerated
from ...numerics.rounding import Origin, Rounding, Run
from ...results.records import Record
from .making import Maker

LAUNCH_LIMIT = 2**16
_LONG, _OTHERS = LAUNCH_LIMIT + 4099, 2
"""So many rows lie past the limit that losing them is a gross fault."""
_MOST_ELEMENTS = 2**23
_PROBED = (128, 256)
"""The sizes at which the work is counted, to see how it grows."""
_MOST_WORK = 2**26
"""Elements that all the steps of one run may make. Attention, which grows with the square, makes far more."""
_MOST_STEPS = 2**12
"""Of the reference, which is run some twenty times."""


class _Work(NamedTuple):
    steps: float
    elements: float


def long_drafts(
    maker: Maker, typical: Draft, few_shapes: bool, record: Record
) -> Iterator[tuple[str, Draft]]:
    space = maker.space
    tiny = {name: rule.nearest(_OTHERS) for name, rule in space.free.items()}
    # A Triton kernel mostly holds a row in one block, and one of 2^17 takes a minute to compile.
    rows = {t.dims[-1] for t in space.tensors.values() if len(t.dims) > 1} if few_shapes else set()

    def resized(name: str, size: int) -> Draft:
        sizes = {**tiny, name: space.free[name].nearest(size)}
        return replace(typical, sizes=sizes, thorough=False, typical=False, hurried=True)

    for name, rule in space.free.items():
        if rule.nearest(_LONG) < LAUNCH_LIMIT:
            continue
        fits = 0 <= space.elements(resized(name, _LONG)) <= _MOST_ELEMENTS and name not in rows
        if fits and _is_affordable(maker, name, few_shapes, [resized(name, size) for size in _PROBED]):
            yield name, resized(name, _LONG)
        else:
            record.note(
                f"Not checked: {name} past 65,535, which may cost too much. A named case can cover it."
            )


def _is_affordable(maker: Maker, name: str, compiles: bool, drafts: list[Draft]) -> bool:
    with tolerated():
        unseen = Record("", "output", "", "")
        calls = [maker.call(maker.case(draft, "output"), unseen)[0] for draft in drafts]
        if calls[0].chance:
            return True
        sizes = [draft.sizes[name] for draft in drafts]
        true = _extrapolated(sizes, [_work(call.true_function(), call.args) for call in calls])
        own = _Work(0, 0)
        if not (compiles or calls[0].registered) and calls[0].kernel.framework.name in ("numpy", "torch"):
            with tolerated():  # A kernel that no tracer can follow is taken to be like its reference.
                own = _extrapolated(sizes, [_work(call.kernel, call.args) for call in calls])
        return 0 < true.steps <= _MOST_STEPS and max(true.elements, own.elements) <= _MOST_WORK
    return False


def _work(routine: Routine | None, args: Values) -> _Work:
    assert routine
    with routine.framework.computing(routine.device):
        routine.simulate(args, [Origin.FINE] * len(args), run := Run(Rounding(0, 0)), True)
    return _Work(max(1, run.steps), run.elements)


def _extrapolated(sizes: list[int], works: list[_Work]) -> _Work:
    """To the long size. What more than doubles with the size is taken to grow with its square."""
    (small, large), (before, after) = sizes, works
    steps = after.steps + (after.steps - before.steps) * _LONG / (large - small)
    square = max(0, after.elements / large - before.elements / small) / (large - small)
    return _Work(steps, after.elements / large * _LONG + square * _LONG**2)
