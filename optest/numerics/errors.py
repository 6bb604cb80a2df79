"""The errors that are not verdicts on a kernel."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from unittest import SkipTest


class UsageError(Exception):
    """optest was called wrongly, or a test would have checked nothing. The message says what to write.

    It is not an `AssertionError`, because it says nothing about the kernel.
    """


class Unsupported(SkipTest):
    """A device, library or kernel is missing. An error in a program, and a skip in a test.

    A kernel may raise it too, with the reason. In a declared class that skips only the one case.
    """


def unknown_name(kind: str, name: object, known: Iterable[str], owner: str = "") -> UsageError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    from difflib import get_close_matches

    names = list(known)
    nearest = get_close_matches(str(name), names, n=1)
    start = f"{owner} has no {kind} {name!r}." if owner else f"There is no {kind} {name!r}."
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" Choose from: {', '.join(names)}." if names else " It takes none."
    return UsageError(start + hint + choices)


def is_out_of_memory(error: BaseException) -> bool:
    """For any framework, none of which need be imported."""
    named = "OutOfMemory" in type(error).__name__ or "RESOURCE_EXHAUSTED" in str(error)[:100]
    return isinstance(error, MemoryError) or named


@contextmanager
def tolerated() -> Iterator[None]:
    """For a run of optest's own devising, which a function may refuse. A lack of memory is no refusal."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
