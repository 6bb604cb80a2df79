"""Runs a class's `prepare`, which makes the op's inputs from the drawn ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...calls.signatures import Function, parameters_of
from ...calls.trees import map_leaves, named_leaves, rebuild
from ...frameworks import Device, Framework, framework_of
from ...frameworks.seeding import seeded
from ...frameworks.transfers import handed_to, settled
from ...inputs.padding import Padded
from ...inputs.tensor import Tensor
from ...numerics.arrays import cast, dtype_of
from ...numerics.dtypes import MINIFLOATS, is_inexact, widest, with_precision
from ...numerics.errors import UsageError, unknown_name
from ...results.findings import outside_domain


@dataclass(frozen=True)
class Preparation:
    function: Function
    framework: Framework
    """With `device`, the reference's."""
    device: Device
    tensors: Mapping[str, Tensor]
    dtype: np.dtype

    def taken(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if name in parameters_of(self.function)}

    def __call__(self, drawn: Mapping[str, Any], known: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """The entries that it returns, as the harness keeps them. `known` holds the sizes and attributes."""
        with self.framework.computing(self.device):
            offered = {"rng": np.random.default_rng(seed), "dtype": self.dtype, **known}
            offered |= {name: map_leaves(self._wide, value) for name, value in drawn.items()}
            parameters = parameters_of(self.function)
            for name, parameter in parameters.items():
                if name not in offered and parameter.default is parameter.empty:
                    raise unknown_name(
                        "input, size or attribute", name, [*self.tensors, *offered], "For prepare, the class"
                    )
            with outside_domain(), seeded(seed % 2**32, self.device), np.errstate(all="ignore"):
                entries = self.function(**{name: offered[name] for name in parameters if name in offered})
            if not isinstance(entries, Mapping):
                raise UsageError(
                    f"prepare returned a {type(entries).__name__}: return a dict of the inputs that it makes."
                )
            return {
                name: rebuild(
                    tree, [self._kept(x, leaf, name) for leaf, x in named_leaves(name, tree).items()]
                )
                for name, tree in entries.items()
            }

    def _wide(self, value: Any) -> Any:
        if not framework_of(value):
            return value
        return handed_to(self.framework, self.device, cast(value, widest(dtype_of(value)), copy=True))

    def _kept(self, value: Any, name: str, whole: str) -> Any:
        if isinstance(value, Padded):
            return Padded(self._kept(value.values, name, whole), value.where)
        if isinstance(value, np.generic) or not framework_of(value):
            return value.item() if isinstance(value, np.generic) else value
        array, tensor = settled(value), self.tensors.get(name) or self.tensors.get(whole)
        own, wanted = dtype_of(array), self.dtype if tensor is None or tensor.dtype is None else tensor.dtype
        if (
            is_inexact(own)
            and is_inexact(wanted)
            and own not in MINIFLOATS
            and (tensor or own == widest(own))
        ):
            return cast(array, with_precision(own, wanted), copy=True)
        both_whole = own.kind in "iu" and wanted.kind in "iu" and tensor is not None
        return cast(array, wanted if both_whole else own, copy=True)
