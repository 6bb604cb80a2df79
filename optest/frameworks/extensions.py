"""Finds the installed packages that register operators, places and frameworks."""

from functools import cache


@cache
def load_extensions() -> None:
    """Import every module named in the `optest` entry-point group, once."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group="optest"):
        entry_point.load()
