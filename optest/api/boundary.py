"""The boundary of every check: its seed goes in, and a record or an exception comes out."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, ParamSpec, TypeVar
from unittest import SkipTest

from ..calls.call import Call
from ..calls.signatures import Function, name_of
from ..numerics.errors import Unsupported, UsageError, unknown_name
from ..results.findings import Finding
from ..results.messages import KernelError, describe_inputs, failure_message, inputs_at, rerun_command
from ..results.records import Record, publish
from ..results.settings import settings

# pytest and unittest both leave out the frames of a module that sets these.
__tracebackhide__ = __unittest = True
_PACKAGE = str(Path(__file__).parents[1])
P = ParamSpec("P")
R = TypeVar("R")


class Outcome(NamedTuple):
    findings: Sequence[Finding]
    context: Mapping[str, str] = {}
    """Lines for the message, by label."""


def outcome_of(call: Call, findings: Sequence[Finding], seed: int) -> Outcome:
    if not findings:
        return Outcome([])
    inputs = f"{describe_inputs(call.names, call.args, call.attrs)}, seed {seed}"
    return Outcome(findings, {"inputs": inputs, "where": inputs_at(findings[0], call.names, call.args)})


def operator_name(op: Function) -> str:
    """For a record. The `apply` of every `torch.autograd.Function` has one name, so its class's is taken."""
    name, owner = name_of(op), getattr(op, "__self__", None)
    return owner.__name__ if name == "apply" and isinstance(owner, type) else name


def seed_for(test: str) -> int:
    return zlib.crc32(f"{test} {settings.seed}".encode())


def conclude(record: Record, check: Callable[[], Outcome], test_id: str | None = None) -> Record:
    """Run `check`, publish what happened, and raise if it found a fault or could not run."""
    try:
        _require_chosen(record)
        findings, context = check()
    except Exception as error:
        record.status = "skipped" if isinstance(error, SkipTest) else "failed"
        record.message = str(error) if isinstance(error, SkipTest) else f"{type(error).__name__}: {error}"
        publish(record)
        raise
    if findings:
        record.status = "failed"
        record.message = failure_message(
            record.operator, findings, {**context, "rerun": rerun_command(test_id)}
        )
        record.tolerance_used = max(finding.tolerance_used for finding in findings)
        record.error_map = next((finding.error_map for finding in findings if finding.error_map), None)
    publish(record)
    if findings:
        if cause := next((finding.cause for finding in findings if finding.cause), None):
            cause.__traceback__, cause.__suppress_context__ = _without_harness(cause), True
        raise KernelError(record.message, findings) from cause
    return record


def _require_chosen(record: Record) -> None:
    if settings.places is not None and record.place not in settings.places:
        raise Unsupported(f"The place {record.place} is not among --optest-places.")
    if settings.dtypes is not None and record.dtype not in settings.dtypes:
        raise Unsupported(f"The dtype {record.dtype} is not among --optest-dtypes.")


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Keep the harness's frames out of the tracebacks of what a user calls."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
                raise _wrong_call(function, error, kwargs) from None
            if isinstance(error, UsageError) and error.__cause__ and error.__cause__.__traceback__:
                error.__cause__.__traceback__ = _without_harness(error.__cause__)
            error.__traceback__ = _without_harness(error)
            raise

    return wrapper


def _wrong_call(function: Callable[..., object], error: TypeError, keywords: Iterable[str]) -> UsageError:
    known = inspect.signature(function).parameters
    for keyword in set(keywords) - set(known):
        return unknown_name("keyword", keyword, known, function.__name__)
    return UsageError(f"{error}.")


def _without_harness(error: BaseException) -> TracebackType | None:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    own = [entry.tb_frame.f_code.co_filename.startswith(_PACKAGE + "/") for entry in entries]
    if isinstance(error, KernelError | UsageError | Unsupported):
        return None
    if own[-1]:  # A bug of optest's own needs every frame.
        return error.__traceback__
    kept = None
    for entry in reversed(entries[len(own) - own[::-1].index(True) :]):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept
