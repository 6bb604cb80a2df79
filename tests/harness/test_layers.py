"""Two modules, judged layer by layer."""

import copy
import re
from collections import OrderedDict

import pytest

import optest
from optest import KernelError, UsageError, check_grad, check_output

torch = pytest.importorskip("torch")
nn = torch.nn

from .models import Block, Norm, pair  # noqa: E402

CHECKS = pytest.mark.parametrize("check", [check_output, check_grad])


def failure(check, model, reference, *inputs, **options):
    with pytest.raises(KernelError) as caught:
        check(model, inputs, reference=reference, **options)
    return caught.value.findings[0].layer, str(caught.value)


def saved(message):
    return re.search(r"saved +(\S+\.optest)", message)[1]


@CHECKS
def test_the_record_lists_each_layers_share(check):
    model, reference, x = pair(torch.bfloat16)
    record = check(model, (x,), reference=reference)
    assert set(record.layers) == {name for name, _ in model.named_modules()} - {""}
    assert 0 < min(record.layers.values()) <= max(record.layers.values()) <= record.tolerance_used <= 1
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    assert check(model, (x,), reference=reference, layers=False).layers == {}


def test_the_innermost_layer_is_named_and_replays():
    model, reference, x = pair()
    model[0].norm.eps = 1e-2
    layer, message = failure(check_output, model, reference, x)
    assert layer == "0.norm" and "in the layer 0.norm (Norm), output 0" in message
    assert "too:" not in message, "The later layers only inherit the error."
    for op, truth in ((model, reference), (model[0].norm, reference[0].norm)):
        with pytest.raises(KernelError, match="output 0 is wrong"):
            optest.replay(saved(message), op, reference=truth)
    assert optest.replay(saved(message), reference, reference=reference).status == "passed"
    with pytest.raises(UsageError, match="do not fit those of Linear"):
        optest.replay(saved(message), model[0].mix, reference=reference)


def test_a_wrong_backward_is_named_and_replays_on_its_real_cotangent():
    model, reference, x = pair()
    model[1].norm.detaches = True
    layer, message = failure(check_grad, model, reference, x)
    assert layer == "1.norm" and "too:" not in message
    (cotangent,) = optest.load_case(saved(message)).attrs["real call"]["cotangents"]
    assert abs(cotangent).min() < 0.1, "Those that optest draws are 0.5 or more."
    with pytest.raises(KernelError, match="gradient of x"):
        optest.replay(saved(message), model, reference=reference)


def test_a_wrong_output_is_blamed_for_the_gradients_that_it_spoils():
    model, reference, x = pair()
    model[0].mix.register_forward_hook(lambda module, args, y: y + 0.1)
    assert failure(check_grad, model, reference, x)[0] == "0.mix"


def test_a_layer_with_no_backward_is_named_unless_the_reference_has_none():
    class Gated(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.gate, self.act = Apply(lambda x: x.detach().sigmoid()), Apply(function)

        def forward(self, x):
            return x * self.gate(x) + self.act(x)

    layer, message = failure(check_grad, Gated(lambda x: x.detach().tanh()), Gated(torch.tanh), pair()[2])
    assert layer == "act" and "is None" in message and "too:" not in message


def test_a_fault_between_layers_is_their_parents():
    model, reference, x = pair()
    model[1].share = 1.01
    assert failure(check_output, model, reference, x)[0] == "1"
    layer, message = failure(check_output, model[1], reference[1], x)
    assert layer == "" and "3 layers that were judged alone pass" in message


def test_a_fault_that_the_whole_hides_fails():
    model, reference, x = pair(torch.bfloat16)
    model[1].share = reference[1].share = 1e-4
    model[1].norm.eps = 1.0
    check_output(model, (x,), reference=reference, layers=False)
    layer, message = failure(check_output, model, reference, x)
    assert layer == "1.norm" and "passes as a whole" in message


class LinearTanh(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@CHECKS
def test_layers_that_one_side_fuses_are_judged_with_their_parent(check):
    x = pair()[2]
    reference = nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.Tanh()))
    record = check(nn.Sequential(nn.Sequential(LinearTanh(16, 16), nn.Identity())), (x,), reference=reference)
    assert set(record.layers) == {"0"} and any("other work" in note for note in record.notes)
    renamed = nn.Sequential(nn.Sequential(OrderedDict(fused=LinearTanh(16, 16), extra=nn.Tanh())))
    assert failure(check, renamed, reference, x)[0] == "0"


class Overwriting(torch.autograd.Function):
    """As fused kernels do, it reuses the memory of its input and of its cotangent."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(ctx.saved_tensors[0].data.mul_(2))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@CHECKS
def test_a_layer_need_only_do_what_its_parent_asks(check):
    def dense_only(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    def model(*functions):
        return nn.Sequential(nn.Linear(16, 16), *map(Apply, functions), nn.Linear(16, 4))

    op = model(torch.relu_, dense_only, Overwriting.apply, torch.tanh)
    reference = model(torch.relu, lambda x: 2 * x, torch.square, torch.tanh_)
    contract = optest.Contract(skip="backward twice")
    assert len(check(op, (pair()[2],), reference=reference, contract=contract).layers) == 6


def test_a_hazard_that_the_whole_fails_is_traced_to_its_layer():
    def model(square):
        return nn.Sequential(nn.Linear(16, 16), Apply(square), nn.Linear(16, 4))

    op, reference = model(Overwriting.apply), model(torch.square)
    layer, message = failure(check_grad, op, reference, pair()[2])
    assert layer == "1" and "two backwards" in message
    with pytest.raises(KernelError, match="two backwards"):
        optest.replay(saved(message), op, reference=reference)


def test_a_layer_that_ignores_strides_is_named_when_they_reach_it():
    op = nn.Sequential(Apply(lambda x: x.as_strided(x.shape, (x.shape[1], 1)) * 2), nn.Tanh())
    layer, message = failure(check_output, op, nn.Sequential(Apply(lambda x: 2 * x), nn.Tanh()), pair()[2])
    assert layer == "0" and "transposed" in message


def test_layers_after_a_nan_are_not_blamed():
    model, reference, x = pair()
    model[0].norm.eps = -100.0
    layer, message = failure(check_output, model, reference, x)
    assert layer == "0.norm" and "too:" not in message
    assert failure(check_grad, model, reference, x)[0] == "0.norm"


def test_a_reference_that_overflows_in_half_precision_excuses_no_layer():
    def model(function):
        return nn.Sequential(Apply(function), Apply(lambda x: 1 + x / 2**14))

    op, reference = model(lambda x: x.abs() * 1.1), model(lambda x: (x * 1e3).square().sqrt() / 1e3)
    layer, message = failure(check_output, op, reference, pair(torch.float16)[2])
    assert layer == "0" and "passes as a whole" in message


class Cache:
    def __init__(self, rows):
        self.rows = rows


class Remembering(nn.Module):
    scale = 1.0

    def forward(self, x, *, cache=None, mask=None, doubled=False):
        if cache is not None:
            x = cache.rows = torch.cat([cache.rows, x])
        return x.cumsum(0)[-len(mask) :].masked_fill(mask, 0) * self.scale * (1 + doubled), None


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.memory = Block(16), Remembering()

    def forward(self, x, cache):
        y, _ = self.memory(
            self.block(x), cache=cache, mask=torch.eye(*x.shape, dtype=torch.bool), doubled=True
        )
        return {"loss": y.float().square().mean(), "hidden": y, "cache": cache}


@CHECKS
def test_caches_masks_and_flags_pass_through_and_a_loss_is_as_coarse_as_its_layers(check):
    x, model = pair(torch.bfloat16)[2], Decoder().bfloat16()
    cache, reference = Cache(rows := x[:3].clone()), copy.deepcopy(model)
    record = check(model, (x, cache), reference=reference)
    assert "memory" in record.layers and "Not checked: what is left in the Cache." in record.notes
    assert cache.rows is rows
    model.memory.scale = 1.1
    layer, message = failure(check, model, reference, x, cache)
    assert layer == "memory" and "without cache" in message
    with pytest.raises(KernelError):
        optest.replay(saved(message), model, reference=reference, attrs={"cache": cache})


def test_a_wide_result_is_as_coarse_as_the_references_layer_makes_it():
    def model(function):
        return nn.Sequential(Apply(function), nn.Tanh())

    coarse, fine = (
        model(lambda x: (x * x).float().softmax(-1)),
        model(lambda x: x.float().square().softmax(-1)),
    )
    x = pair(torch.bfloat16)[2]
    assert "0" in check_output(coarse, (x,), reference=coarse).layers
    assert failure(check_output, coarse, fine, x)[0] == "0"


def test_a_layer_that_rounds_too_much_does_not_excuse_itself():
    model, reference, x = pair()
    model[0].act = Apply(lambda x: x.bfloat16().tanh().float())
    assert failure(check_output, model, reference, x)[0] == "0.act"


def test_compiled_code_is_judged_as_it_runs():
    def wrong_backend(graph, inputs):
        compilations.append(graph)
        return lambda *args: [y * 1.01 for y in graph(*args)]

    compilations, (model, reference, x) = [], pair()
    torch._dynamo.reset()
    model[1] = torch.compile(model[1], backend=wrong_backend)
    assert failure(check_output, model, reference, x)[0] == "1"
    assert len(compilations) == 1
    model, reference, x = pair()
    record = check_output(torch.compile(model, backend="eager"), (x,), reference=reference)
    assert "0.norm" in record.layers and any("layers uncompiled" in note for note in record.notes)


def test_a_checkpointed_layer_is_judged_once():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    model, reference = Checkpointed(Norm(16), nn.Tanh()), nn.Sequential(Norm(16), nn.Tanh())
    assert set(check_grad(model, (pair()[2],), reference=reference).layers) == {"0", "1"}
    model[0].detaches = True
    assert failure(check_grad, model, reference, pair()[2])[0] == "0"


def test_a_tolerance_for_the_whole_leaves_the_layers_out():
    model, reference, x = pair()
    model[0].norm.eps = 1e-3
    record = check_output(model, (x,), reference=reference, rtol=0.01, atol=0.01)
    assert not record.layers and any("each layer by itself" in note for note in record.notes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_large_layers_on_a_gpu(dtype):
    optest.require_place("cuda")
    model = nn.Sequential(Block(512), Block(512)).to("cuda", dtype)
    reference, x = copy.deepcopy(model), torch.randn(256, 512, device="cuda", dtype=dtype)
    assert len(check_output(model, (x,), reference=reference).layers) == 8
    model[1].norm.detaches = True
    layer, message = failure(check_grad, model, reference, x)
    assert layer == "1.norm"
    with pytest.raises(KernelError):
        optest.replay(saved(message), model, reference=reference)


class Branch(nn.Module):
    """So slight that the whole hides any fault in it."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return x + 1e-3 * self.layers(x)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "wrong", [lambda x: (2 * x.tanh() - x.tanh().detach()).view(x.shape), lambda x: x.detach().tanh()]
)
def test_a_layer_is_judged_though_no_cotangent_reaches_its_own_output(wrong):
    model, reference = (Branch(Function(f), nn.ReLU(inplace=True)) for f in (wrong, lambda x: x.tanh() + 0))
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert failure(check_grad, model, reference, x)[0] == "layers.0"


def test_a_layer_needs_no_gradient_that_its_parent_stops():
    stop = Function(torch.detach)
    model, reference = (Branch(Function(f), stop) for f in (lambda x: x.detach().tanh(), torch.tanh))
    assert check_grad(model, (torch.randn(8, 8),), reference=reference).status == "passed"


def test_a_modules_own_weights_are_given_no_gaps():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    assert check_grad(model, (x,), reference=copy.deepcopy(model)).status == "passed"


def steep_tanh(x):
    return 2 * x.tanh() - x.tanh().detach()


class Reentrant(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("function", "kind"),
    [(torch.tanh, Reentrant), (steep_tanh, nn.Sequential), (lambda x: x.detach().tanh(), nn.Sequential)],
)
def test_layers_in_reentrant_checkpoints_are_judged(function, kind):
    def model(kind, function):
        return kind(nn.Linear(16, 16), kind(Branch(Apply(function))))

    op, reference, x = model(Reentrant, function), model(kind, torch.tanh), pair()[2]
    # Such a checkpoint truly gives its weights no gradient unless its input needs one.
    contract = optest.Contract(skip="some gradients")
    if function is torch.tanh:
        assert len(check_grad(op, (x,), reference=reference, contract=contract).layers) == 5
    else:
        layer, message = failure(check_grad, op, reference, x, contract=contract)
        assert layer == "1.0.layers.0" and "too:" not in message


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpoint_hides_no_backward_that_op_and_reference_share():
    class Steep(Overwriting):
        backward = staticmethod(lambda ctx, grad: 3 * grad * ctx.saved_tensors[0])

    model = Reentrant(Apply(Steep.apply))
    failure(check_grad, model, copy.deepcopy(model), pair()[2][0], layers=False)


def test_a_layer_that_the_reference_shares_is_paired_under_each_name():
    op, act = nn.Sequential(Apply(torch.tanh), Apply(steep_tanh)), nn.Tanh()
    assert failure(check_grad, op, nn.Sequential(act, act), pair()[2])[0] == "1"


@CHECKS
def test_a_late_call_of_a_shared_layer_is_named(check, monkeypatch):
    def model(act):
        return nn.Sequential(act, act, nn.Sequential(Apply(lambda x: 100 * x), act))

    monkeypatch.setattr("optest.api.layers.recording.EARLY_CALLS", 1)
    op, reference = model(Apply(lambda x: x.clamp(max=10))), model(Apply(lambda x: x + 0))
    assert failure(check, op, reference, pair()[2])[0] == "0"


def test_a_trunk_is_judged_again_only_if_its_backward_has_steps_of_its_own(monkeypatch):
    class Scaling(nn.Sequential):
        def forward(self, ids):
            return 2 * super().forward(ids)

    def runs(kind, deeper):
        monkeypatch.setattr("optest.api.layers.trunks._DEEPER", deeper)
        torch.manual_seed(0)
        model = nn.Sequential(kind(nn.Embedding(4, 8), nn.Tanh()))
        record = check_grad(model, (torch.arange(4),), reference=copy.deepcopy(model), seed=0)
        assert set(record.layers) == {"0", "0.0", "0.1"}
        return record.runs

    assert runs(nn.Sequential, 1) < runs(nn.Sequential, 16) and runs(Scaling, 1) == runs(Scaling, 16)
