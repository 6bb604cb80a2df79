"""A kernel checked on the calls that a program makes."""

import copy
import gc
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import optest
from optest import Contract, KernelError, UsageError, watch
from optest.api.watching.gate import MOST_SETTINGS
from optest.results.records import record_listeners
from optest.results.settings import settings

torch = pytest.importorskip("torch")
nn = torch.nn

from .models import Norm, pair  # noqa: E402

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def checks():
    """The kind of each check that is made."""
    made = []
    record_listeners.append(lambda record: made.append(record.check))
    yield made
    record_listeners.pop()


def scaled(x, by=2.0):
    return x * by


def saved(error):
    return re.search(r"saved +(\S+\.optest)", str(error))[1]


def test_each_new_signature_is_checked_once(checks):
    watched = watch(scaled, reference=scaled)
    for _ in range(2):
        for x in (X, X[:2], X.T, X.double(), X.numpy()):
            assert (watched(x) == 2 * x).all()
        watched(X, by=3.0)
    assert checks == ["output"] * 6 and watched.__name__ == "scaled"


def test_later_calls_are_checked_at_the_rate(checks):
    watched = watch(scaled, reference=scaled, rate=0.25)
    for _ in range(9):
        watched(X)
    assert len(checks) == 3


def test_a_setting_that_never_repeats_is_not_checked_for_ever(checks):
    watched = watch(scaled, reference=scaled)
    for step in range(1, 30):
        watched(X.numpy(), step)
    assert len(checks) == MOST_SETTINGS


def test_a_wrong_call_raises_and_replays_in_its_own_layout():
    def ignores_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    contract = Contract(contiguous=True)
    watched = watch(ignores_strides, reference=scaled, contract=contract)
    watched(X)
    with pytest.raises(KernelError, match="ignores_strides: output 0 is wrong") as caught:
        watched(X.T)
    with pytest.raises(KernelError, match="output 0 is wrong"):
        optest.replay(saved(caught.value), ignores_strides, reference=scaled, contract=contract)
    assert optest.replay(saved(caught.value), scaled, reference=scaled).status == "passed"


def test_the_result_that_the_program_got_is_the_one_judged():
    calls = []

    def wrong_when_cold(x):
        calls.append(1)
        return x * (2 if len(calls) > 1 else 3)

    with pytest.raises(KernelError):
        watch(wrong_when_cold, reference=scaled)(X)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.clamp(-10, 10)


def test_the_backward_is_judged_on_the_real_cotangent():
    x = X.clone().requires_grad_()
    optest.check_grad(Clipped.apply, (x,), reference=scaled)
    loss = (100 * watch(Clipped.apply, reference=scaled)(x) ** 2).sum()
    with pytest.raises(KernelError, match="the gradient of") as caught:
        loss.backward()
    with pytest.raises(KernelError, match="the gradient of"):
        optest.replay(saved(caught.value), Clipped.apply, reference=scaled)


@pytest.mark.parametrize("others", [lambda x: [], lambda x: [x.tanh()]])
def test_an_op_that_cuts_a_gradient_fails_unless_the_reference_does(others):
    def cutting(x):
        return 2 * x.detach(), *others(x)

    def reference(x):
        return 2 * x, *others(x)

    x = X.clone().requires_grad_()
    with pytest.raises(KernelError, match="gradient of x is None through output 0") as caught:
        watch(cutting, reference=reference)(x)
    with pytest.raises(KernelError, match="gradient of x"):
        optest.replay(saved(caught.value), cutting, reference=reference)
    watch(cutting, reference=cutting)(x)
    watch(lambda x: x.detach().sign(), reference=torch.sign)(x)
    with torch.no_grad():
        watch(cutting, reference=reference)(x)


def test_every_item_of_a_list_counts_in_a_signature(checks):
    watched, many = watch(np.concatenate, reference=np.concatenate, contract=Contract(contiguous=True)), 17
    for last in (2, 2, 3):
        watched([np.arange(2.0)] * many + [np.arange(last + 0.0)])
    assert len(checks) == 2


def test_a_cotangent_of_zeros_does_not_pass_a_wrong_backward():
    wrong = Norm(16)
    wrong.detaches = True
    with pytest.raises(KernelError, match="gradient of x"):
        (0 * watch(wrong, reference=Norm(16))(X.clone().requires_grad_())).sum().backward()


class Counting(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(16)
        self.history, self.calls = [], torch.zeros(())

    def forward(self, x):
        self.history.append(len(x))
        self.calls += 1
        return super().forward(x)


def trained(watching, checkpointed):
    """All that a few steps leave behind."""

    def add_into(total, x):
        return total.add_(x)

    def noisy(x):
        return x * (torch.rand(x.shape, dtype=torch.float64) > 0.5)

    model, _, x = pair()
    norm, hooked = Counting(), []
    norm.register_forward_hook(lambda *_: hooked.append(1))
    if watching:
        add_into = watch(add_into, reference=add_into, contract=Contract(in_place="total"), rate=1)
        noisy = watch(noisy, reference=noisy, contract=Contract(random=True), rate=1)
        norm = watch(norm, reference=nn.BatchNorm1d(16), rate=1)
        model[0].norm = watch(model[0].norm, reference=Norm(16), rate=1)
    optimiser = torch.optim.SGD([*model.parameters(), *norm.parameters()], 0.1)
    for _ in range(2):
        y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        loss = noisy(add_into(norm(y), y)).square().mean()
        loss.backward()
        optimiser.step()
    tensors = model.state_dict() | norm.state_dict() | {"loss": loss, "calls": norm.calls}
    return tensors | {"random": torch.get_rng_state(), "others": torch.tensor([*norm.history, *hooked])}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_program_runs_as_it_would_have(checks, checkpointed):
    plain, watched = trained(False, checkpointed), trained(True, checkpointed)
    assert checks.count("grad") == 8 and list(plain) == list(watched)
    assert [name for name in plain if not torch.equal(plain[name], watched[name])] == []


def test_a_watched_module_follows_its_mode_and_is_copied_unwatched(checks):
    module = nn.BatchNorm1d(16)
    watched = watch(module, reference=nn.BatchNorm1d(16))
    watched(X)
    watched.eval()(X)
    assert len(checks) == 2 and not module.training and isinstance(watched, nn.BatchNorm1d)
    for twin in (copy.deepcopy(watched), pickle.loads(pickle.dumps(watched))):
        assert type(twin) is nn.BatchNorm1d and twin.weight is not module.weight


def test_a_module_takes_a_function_of_its_weights_for_a_reference():
    with pytest.raises(KernelError, match="Norm: output 0"):
        watch(Norm(16, 1.0), reference=lambda x, gain: nn.functional.rms_norm(x, [16], gain, 1e-5))(X)


def test_autocast_and_inference_mode_are_followed(checks):
    watched = watch(nn.Linear(16, 16), reference=nn.Linear(16, 16))
    with torch.autocast("cpu"):
        y = watched(X)
    y.float().square().sum().backward()
    with torch.inference_mode():
        watched(X + 1)
    assert y.dtype == torch.bfloat16 and checks == ["output", "grad", "output"]


def test_failures_can_be_logged_and_their_files_are_bounded(caplog):
    watched = watch(scaled, reference=lambda x: 3 * x, on_failure="log", rate=1, disk_bytes=100_000)
    for k in range(6):
        assert (watched(x := np.arange(k, k + 4096.0)) == 2 * x).all()
    sizes = [path.stat().st_size for path in Path(settings.case_dir).iterdir()]
    assert len(caplog.records) == 6 and len(sizes) == 2 and sum(sizes) <= 100_000
    assert "would pass 100,000 bytes" in caplog.messages[-1]


def test_a_reference_that_does_not_fit_is_reported(caplog):
    with pytest.raises(UsageError, match="cannot be called"):
        watch(scaled, reference=lambda x: 2 * x)(X, by=3.0)
    assert (watch(scaled, reference=lambda: 0, on_failure="log")(X) == 2 * X).all()
    assert any("could not check a call" in message for message in caplog.messages)


def test_compiled_code_is_not_checked_and_the_watch_says_so(caplog, checks):
    gc.collect()
    caplog.clear()
    watched = watch(scaled, reference=lambda x: 3 * x)
    compiled = torch.compile(lambda x: watched(x) + 1, backend="eager", fullgraph=True)
    for x in (X, X, X[0]):
        assert torch.equal(compiled(x), 2 * x + 1)
    assert torch.equal(torch.vmap(watched)(X), 2 * X)
    assert not checks
    assert [record.message for record in caplog.records if record.name == "optest"] == [
        "The watch on scaled checks nothing in compiled code.",
        "The watch on scaled checks nothing in a trace.",
    ]
    with pytest.raises(KernelError):
        watched(X)


def test_a_compiled_op_is_not_compiled_again_for_hazards():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    watch(torch.compile(lambda x: 2 * x, backend=backend), reference=scaled)(X)
    assert len(graphs) == 1


def test_a_model_with_a_watched_layer_compiles_whole(checks):
    model, reference, x = pair()
    model[0].norm = watch(model[0].norm, reference=Norm(16))
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), reference(x)) and not checks
    assert torch.equal(model(x), reference(x)) and checks == ["output"]


def test_jax_is_checked_outside_its_transforms(checks):
    jax = pytest.importorskip("jax")
    watched, x = watch(scaled, reference=scaled), jax.numpy.arange(4.0)
    assert jax.jit(watched)(x)[1] == 2 and not checks
    assert watched(x)[1] == 2 and checks == ["output"]


def test_a_watch_that_checked_nothing_says_so_at_the_end(caplog):
    gc.collect()
    caplog.clear()
    watch(scaled, reference=scaled)(X)
    watch(np.sqrt, reference=np.sqrt)
    gc.collect()
    assert caplog.messages == ["The watch on sqrt checked no call."]


def test_signatures_are_written_once_and_hold_no_data(tmp_path):
    for _ in range(2):
        watch(scaled, reference=scaled, signatures=tmp_path / "seen.jsonl")(X.T, by=3.0)
    array = {"dtype": "float32", "shape": [16, 4], "strides": [1, 16], "offset": 0}
    assert json.loads((tmp_path / "seen.jsonl").read_text()) == {
        "arrays": {"x": array},
        "weights": {},
        "settings": {"by": 3},
    }


@pytest.mark.parametrize(
    "options",
    [{"rate": 2}, {"on_failure": "warn"}, {"disk_bytes": -1}, {"signatures": 3}, {"reference": None}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        watch(scaled, **{"reference": scaled, **options})


def test_a_gpu_program_and_its_graph_capture(caplog, checks):
    optest.require_place("cuda")
    norm, x = Norm(512).cuda(), torch.randn(256, 512, device="cuda", requires_grad=True)
    watched, state = watch(norm, reference=Norm(512)), torch.cuda.get_rng_state()
    watched(x).square().sum().backward()
    assert checks == ["output", "grad"] and torch.equal(state, torch.cuda.get_rng_state())
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = watched(x)
    graph.replay()
    assert torch.equal(y, norm(x)) and len(checks) == 2
    assert "The watch on Norm checks nothing in a graph capture." in caplog.messages
    norm.detaches = True
    with pytest.raises(KernelError, match="gradient of x"):
        watched(x[:200]).square().sum().backward()
