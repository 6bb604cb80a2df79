"""What a torch program has round a call: a compiler, autocast, a graph. torch is not imported here."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

from .base import Array


def uncompiled() -> AbstractContextManager[object]:
    """Meanwhile compiled code runs as it was written, and the compiler learns nothing from that."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return sys.modules["torch"].compiler.set_stance("force_eager")


def autocast_dtype(place: str) -> str | None:
    """The name of the type that autocast now converts to, if it is on."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_autocast_enabled(place):
        return None
    return str(torch.get_autocast_dtype(place)).removeprefix("torch.")


def autocast(place: str, dtype: str | None) -> AbstractContextManager[object]:
    """None turns it off."""
    if dtype is None and autocast_dtype(place) is None:
        return nullcontext()
    torch = sys.modules["torch"]
    # Its cache of converted weights goes by identity, and each run has other weights.
    return torch.autocast(place, dtype and getattr(torch, dtype), dtype is not None, cache_enabled=False)


def is_transformed() -> bool:
    """Whether tensors now stand for others, or their steps are recorded: in `vmap`, a trace or a mode."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.jit.is_tracing()
    )


@contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Meanwhile tensors are saved for a backward as they are, and not by the program's own hooks."""
    torch = sys.modules.get("torch")
    hooked = torch is not None and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    same = (lambda x: x.detach(), lambda x: x)
    with sys.modules["torch"].autograd.graph.saved_tensors_hooks(*same) if hooked else nullcontext():
        yield


def copied(value: Any, change: Callable[[Array], Array]) -> Any:
    """A deep copy of any object, with `change` of each tensor in it."""
    if "torch" not in sys.modules:
        return copy.deepcopy(value)
    # A parameter copies itself without asking the mode.
    weights = value.parameters() if isinstance(value, sys.modules["torch"].nn.Module) else ()
    changed = {id(x): change(x) for x in weights}
    with _copying_mode()(change):
        return copy.deepcopy(value, changed)


@cache
def _copying_mode() -> Any:
    torch = sys.modules["torch"]

    class Copying(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __init__(self, change: Callable[[Array], Array]) -> None:
            super().__init__()
            self._change = change

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.Tensor.__deepcopy__:
                return self._change(args[0])
            return function(*args, **kwargs or {})

    return Copying


def in_backward() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def tracks_gradients() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].is_grad_enabled()


def nodes_made() -> int:
    """So far, by this thread. Each is a step of some backward, and has the count before it for its number."""
    return int(sys.modules["torch"]._C._autograd._get_sequence_nr())


def needs_grad(value: Any) -> bool:
    return getattr(value, "requires_grad", False) is True


def after_backward(outputs: Sequence[Any], receive: Callable[[list[Array]], None]) -> None:
    """Once a backward through any of `outputs` is over, `receive` gets a copy of the cotangent of each.

    Hooks add nothing to the graph, so the program's gradients keep their bits.
    """
    cotangents: list[Array] = [None] * len(outputs)

    def finish() -> None:
        for handle in handles:
            handle.remove()
        receive(cotangents)

    def keep(k: int, cotangent: Array) -> None:
        if not _is_plain(cotangent):
            return
        if all(earlier is None for earlier in cotangents):
            sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(finish)
        cotangents[k] = cotangent.detach().clone()  # A backward may overwrite it.

    def keep_part(k: int, part_of: Callable[[Array], Array], whole: Array) -> None:
        if cotangents[k] is None and _is_plain(whole):
            keep(k, part_of(whole))

    handles = [y.register_hook(partial(keep, k)) for k, y in enumerate(outputs) if needs_grad(y)]
    # A view that is later changed in place loses its hooks, as a Linear's output does before a ReLU.
    for k, y in enumerate(outputs):
        if needs_grad(y) and y._base is not None and y._base.grad_fn and y._base.dtype == y.dtype:
            handles.append(y._base.register_hook(partial(keep_part, k, viewer(y))))


def _is_plain(cotangent: Array) -> bool:
    """Not absent, and not a batch of them, as in a Jacobian."""
    is_batch = sys.modules["torch"]._C._functorch.is_legacy_batchedtensor
    return cotangent is not None and not is_transformed() and not is_batch(cotangent)


def viewer(view: Array) -> Callable[[Array], Array]:
    """From a tensor like the base of `view` to the same part of it. It keeps no tensor alive."""
    strides = view._base.stride()
    part = view.shape, view.stride(), view.storage_offset() - view._base.storage_offset()
    return lambda whole: whole.new_empty_strided(whole.shape, strides).copy_(whole.detach()).as_strided(*part)
