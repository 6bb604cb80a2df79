"""Nested tuples and lists of arrays, flattened and put back together."""

from collections.abc import Iterator, Sequence
from typing import Any


def flatten(tree: Any) -> list[Any]:
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in flatten(branch)]
    return [tree]


def outline(tree: Any) -> Any:
    """The nesting alone, which keeps no array alive."""
    if isinstance(tree, tuple | list):
        branches = [outline(branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return None


def rebuild(template: Any, leaves: Sequence[Any]) -> Any:
    def fill(tree: Any, remaining: Iterator[Any]) -> Any:
        if isinstance(tree, tuple | list):
            return type(tree)(fill(branch, remaining) for branch in tree)
        return next(remaining)

    return fill(template, iter(leaves))
