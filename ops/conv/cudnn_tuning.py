"""Chooses among cuDNN's plans for a problem, by timing them where that is worth the wait."""

from collections.abc import Callable, Iterator
from itertools import islice
from math import prod

import cudnn
import cupy

from optest import Unsupported

from .cudnn_graphs import Plan, Problem, candidate_plans

Launch = Callable[[Plan], None]
_MODES = [cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK]


def is_worth_timing(problem: Problem) -> bool:
    geometry = problem.geometry
    return (
        geometry.exhaustive_search or prod(geometry.output_shape) * prod(geometry.filter_shape[1:]) > 1 << 20
    )


def first_plan(problem: Problem, handle: int) -> Plan:
    return next(_plans(problem, handle))


def fastest_plan(problem: Problem, handle: int, launch: Launch) -> Plan:
    plans = list(islice(_plans(problem, handle), None if problem.geometry.exhaustive_search else 8))
    return min(plans, key=lambda plan: _time(launch, plan))


def _plans(problem: Problem, handle: int) -> Iterator[Plan]:
    found = False
    for plan in candidate_plans(problem, _MODES, handle=handle):
        found = True
        yield plan
    if not found:
        raise Unsupported(f"cuDNN has no plan for {problem}.")


def _time(launch: Launch, plan: Plan) -> float:
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    launch(plan)
    start.record()
    for _ in range(3):
        launch(plan)
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end)
