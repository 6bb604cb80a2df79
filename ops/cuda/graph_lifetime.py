"""Ties Python objects to the life of a CUDA graph, through a CUDA user object.

CUDA runs a user object's destructor once the graph, its clones, its executables and their launches are all
gone. It does so on a thread of its own, which must neither block nor call CUDA, and so cannot run Python.
The destructor is therefore a C function that opens a lock, and a thread of ours waits at that lock.
"""

import ctypes
import threading
from typing import Any

from cuda.bindings import driver


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    # Unlike those of `ctypes.pythonapi` itself, calls through this prototype let go of the GIL.
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# The interpreter's plain locks are there on every platform, and any thread may open one without the GIL.
_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire_lock = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)
_RELEASE_LOCK_ADDRESS = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value
_WAIT = 1

_RESOURCES: dict[int, list[object]] = {}
"""By the id of the capture, which CUDA never uses twice."""
# Streams of several threads can join one capture.
_REGISTERING = threading.Lock()


def resources_of_capture(stream: int) -> list[object]:
    """A list that is kept for as long as the graph into which `stream` is being captured."""
    status, capture_id, graph, *_ = _call("cuStreamGetCaptureInfo", stream)
    if status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        # An error has ended the capture, so there will be no graph.
        return []
    capture = int(capture_id)
    with _REGISTERING:
        if capture not in _RESOURCES:
            (context,) = _call("cuCtxGetCurrent")
            lock = _lock_opened_by_destruction(graph)
            _RESOURCES[capture] = []
            # A daemon, because a graph may well last until the program ends.
            threading.Thread(target=_drop_resources, args=(capture, lock, context), daemon=True).start()
        return _RESOURCES[capture]


def _lock_opened_by_destruction(graph: Any) -> int:
    lock, references = _new_lock(), 1
    _acquire_lock(lock, _WAIT)
    destructor = driver.CUhostFn(_RELEASE_LOCK_ADDRESS)
    no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    (user_object,) = _call("cuUserObjectCreate", lock, destructor, references, no_sync.value)
    move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    _call("cuGraphRetainUserObject", graph, user_object, references, move.value)
    return lock


def _drop_resources(capture: int, lock: int, context: Any) -> None:
    _acquire_lock(lock, _WAIT)
    _free_lock(lock)
    # These two fail only if CUDA is shutting down, when there is nothing left to protect.
    # With no context, freeing memory would make one on device 0.
    driver.cuCtxSetCurrent(context)
    # In any other mode, freeing memory would invalidate a global capture under way on another thread.
    driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    del _RESOURCES[capture]


def _call(name: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"Memory cannot be tied to a CUDA graph, because {name} returned {status.name}.")
    return results
