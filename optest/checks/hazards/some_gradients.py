"""The backward with some inputs frozen, where it may take another path."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

from ...calls.call import Call
from ...calls.trees import whole_name
from ...results.findings import Finding
from ..missing import with_missing
from .baseline import Baseline, Hazard, Trial

_EVERY_SUBSET, _MOST_GROUPS = 3, 8
"""Past three inputs each is tried alone and left out. A module's many weights go in so many groups."""


def _trials(baseline: Baseline) -> Iterator[Trial]:
    call = baseline.call
    if not baseline.is_first_backward or not call.thorough or not call.origin.kernel.heeds_wrt:
        return
    groups = [call.wrt[start::_MOST_GROUPS] for start in range(min(len(call.wrt), _MOST_GROUPS))]
    sizes = range(1, len(groups)) if len(groups) <= _EVERY_SUBSET else (1, len(groups) - 1)
    subsets = [
        sorted(k for group in chosen for k in group)
        for size in sizes
        for chosen in combinations(groups, size)
    ]
    for wrt in subsets if call.typical or not subsets else [subsets[call.seed % len(subsets)]]:
        yield Trial(_requiring(call.origin, wrt), partial(_with_only, baseline, wrt))


def _with_only(baseline: Baseline, wrt: Sequence[int]) -> list[Finding]:
    call = baseline.call
    kernel = call.origin.kernel.backward(call.cotangents, wrt)
    assert kernel
    if any(call.origin.kernel.stated[:1]) or "vjp" in baseline.own_rules or call.contract.alignment:
        gradients = baseline.run_as(kernel.function)
    else:
        # The framework's own backward needs no fences, which would double the time of a small check.
        with baseline.running():
            gradients = kernel(call.args)
    found = dict(zip(wrt, gradients, strict=True))
    results = [found.get(k, cold) for k, cold in zip(call.wrt, baseline.cold, strict=True)]
    findings = baseline.same_answer(results)
    if findings and kernel.absent:
        some = call.origin.backward(call.args[: call.cotangents], wrt)
        some.kernel.absent.update(kernel.absent)
        return [replace(finding, remedy="") for finding in with_missing(some, findings)]
    return findings


def requiring(backward: Call) -> str:
    assert backward.forward
    return _requiring(backward.forward, backward.wrt)


def _requiring(forward: Call, wrt: Sequence[int]) -> str:
    names = list(dict.fromkeys(whole_name(forward.names[k]) for k in wrt))
    if len(wrt) == len(forward.differentiable()) and len(names) > _EVERY_SUBSET:
        return "with every input requiring a gradient"
    only = "only " if len(wrt) < len(forward.differentiable()) else ""
    if len(names) > _MOST_GROUPS:
        names[_MOST_GROUPS:] = [f"{len(names) - _MOST_GROUPS} more"]
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return f"with {only}{listed} requiring a gradient"


HAZARD = Hazard(
    "some gradients",
    "A gradient must not depend on which others are asked for; or declare Contract(skip='some gradients').",
    _trials,
)
