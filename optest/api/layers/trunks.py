"""The layers whose gradient check would only repeat the whole's, as that of a model without its head does."""

from collections.abc import Iterator, Sequence

from .recording import LayerCall

_DEEPER = 16
"""Times the calls of the rest of the model, whose rounding then adds little to the whole's limits."""


def covered_by_whole(calls: Sequence[LayerCall]) -> list[LayerCall]:
    """Their gradients are among the whole's, at the same cotangent, and as sharply judged there."""
    every = list(_with_inner(calls))
    sizes = {call: sum(1 for _ in _with_inner([call])) for call in every}
    # The model's own call is one of the rest.
    deep = (call for call, size in sizes.items() if size >= _DEEPER * (len(every) + 1 - size))
    return [call for call in deep if _only_chains_layers(call) and _has_gradients_only_of_weights(call)]


def _with_inner(calls: Sequence[LayerCall]) -> Iterator[LayerCall]:
    for call in calls:
        yield call
        yield from _with_inner(call.inner)


def _only_chains_layers(call: LayerCall) -> bool:
    """Each step of its backward belongs to a layer inside, which a cotangent has reached."""
    reached = (inner for inner in call.inner if inner.snapshot and inner.snapshot.cotangents)
    return len(call.nodes) == sum(len(inner.nodes) for inner in reached if not inner.is_late)


def _has_gradients_only_of_weights(call: LayerCall) -> bool:
    if call.snapshot is None or not call.snapshot.cotangents:
        return False
    read = call.snapshot.read
    return all(read.arguments.names[k] in read.arguments.inputs.weights for k in read.marked)
