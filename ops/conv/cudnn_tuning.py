"""Chooses the plan for a problem: the fastest candidate that proves precise enough."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import inf, prod

import ml_dtypes

from .cudnn_graphs import Plan, engine_plans, is_small
from .depthwise_plan import DepthwisePlan
from .geometry import Geometry
from .probe import Probe
from .problem import ROLES, Problem
from .transposed_plan import TransposedPlan, transposed_roles

_TIMED_BY_DEFAULT = 10
_TIMING_ROUNDS = 3
# What a call costs the host before it reaches its plan.
_CALL_SECONDS = 5e-6
_SPARE_WORKSPACE_BYTES = 256 << 20
# Very long sums miss the limit on every plan. An error this many times the limit is no longer rounding.
_LAST_RESORT = 16


def choose_plan(problem: Problem, handle: int) -> Plan:
    probe, limit = Probe(problem, handle), error_limit(problem.geometry)
    errors: dict[Plan, float] = {}
    for plan in _ranked(problem, handle, probe):
        with suppress(MemoryError):
            errors[plan] = probe.error(plan)
            if errors[plan] <= limit:
                return plan
    if min(errors.values(), default=inf) > _LAST_RESORT * limit:
        raise RuntimeError(
            f"cuDNN has no plan that fits in memory and computes this convolution correctly: {problem}. "
            "Pass use_cudnn=False to run it without cuDNN."
        )
    return min(errors, key=errors.__getitem__)


def error_limit(geometry: Geometry) -> float:
    """The most that `Probe.error` may be."""
    roundoff = float(ml_dtypes.finfo(geometry.dtype).eps) / 2
    if geometry.dtype.itemsize == 2:
        # A float32 sum adds next to nothing. A second rounding on the way adds about roundoff / 4.
        return roundoff / 16
    if geometry.dtype == "float32" and geometry.allow_tf32:
        return 2.0**-9
    return 96 * roundoff


def candidates(problem: Problem, handle: int) -> list[Iterator[Plan]]:
    """cuDNN's plans for the problem's own layout, then those for channels last, then our own."""
    sources: list[Iterator[Plan]] = [_affordable(problem, handle)]
    if transposed_roles(problem):
        sources.append(
            TransposedPlan(problem, plan) for plan in _affordable(problem.all_channels_last(), handle)
        )
    if DepthwisePlan.fits(problem) and not is_small(problem):
        sources.append(iter([DepthwisePlan(problem)]))
    return sources


def _affordable(problem: Problem, handle: int) -> Iterator[Plan]:
    arrays_bytes = sum(prod(problem.shape(role)) for role in ROLES) * problem.geometry.dtype.itemsize
    limit = _SPARE_WORKSPACE_BYTES + 4 * arrays_bytes
    return (plan for plan in engine_plans(problem, handle) if plan.workspace_bytes <= limit)


def _ranked(problem: Problem, handle: int, probe: Probe) -> Iterator[Plan]:
    """Every candidate, the most promising first. Later ones are built and timed only when asked for."""
    sources, exhaustive = candidates(problem, handle), problem.geometry.exhaustive_search
    if is_small(problem) and not exhaustive:
        for source in sources:
            yield from source
    count = None if exhaustive else _TIMED_BY_DEFAULT
    while plans := [plan for source in sources for plan in islice(source, count)]:
        yield from _by_speed(plans, probe)


def _by_speed(plans: list[Plan], probe: Probe) -> list[Plan]:
    times: dict[Plan, list[tuple[float, float]]] = {}
    for plan in plans:
        with suppress(MemoryError):
            # Twice, because the first run also loads the kernel.
            times[plan] = [probe.seconds(plan, 1), probe.seconds(plan, 1)]

    def cost(plan: Plan) -> float:
        device, host = map(min, zip(*times[plan], strict=True))
        # A caller waits for the slower of the two, unless other work has filled the device's queue.
        return device / 4 + max(device, host + _CALL_SECONDS)

    for _ in range(_TIMING_ROUNDS):
        hopeless = 2 * min(map(cost, times), default=inf) + 50e-6
        for plan in times:
            if cost(plan) < hopeless:
                times[plan].append(probe.seconds(plan, 4))
    return sorted(times, key=cost)
