"""The declared form. Its modules load only for a class that may be declared."""

from typing import Any


def declares_late(cls: Any) -> bool:
    """Whether `setUp` seems to hold the declaration, from which no test is made."""
    return {"op", "inputs", "Tensor"} <= set(getattr(getattr(cls.setUp, "__code__", None), "co_names", ()))
