"""HTML in which everything is escaped unless this module built it."""

from collections.abc import Iterable
from html import escape

from .digest import visible


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. `class_` gives the attribute "class", `data_x` "data-x"; None leaves one out."""
    opening = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(visible(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("br", "img", "input", "meta"):
        return Markup(f"<{opening}>")
    return Markup(f"<{opening}>{_join(children)}</{name}>")


def _join(child: object) -> str:
    if isinstance(child, Markup):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return "".join(map(_join, child))
    return "" if child is None else escape(visible(str(child)), quote=False)
