"""The gradients that a watched program itself gets, which a rerun may not repeat."""

import copy
import gc
import weakref

import pytest

from optest import Contract, KernelError, require_place, watch

torch = pytest.importorskip("torch")
nn = torch.nn

OWN = "gradient of (x|input_0) .* in the program's own backward"
workspace = {}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, **options):
    return torch.randn(*shape or (4, 8), requires_grad=True, **options)


def backward(*outputs):
    sum((y * torch.randn_like(y)).sum() for y in outputs).backward()


class Product(torch.autograd.Function):
    """Its backward finds a factor in the workspace, where the rest of the program may have written."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.key, ctx.x = object(), x.detach()
        workspace[ctx.key] = factor.detach().clone()
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * workspace[ctx.key], grad * ctx.x


def dropped(multiply):
    return lambda x: multiply(x, (torch.rand(x.shape, dtype=torch.float64) > 0.5).to(x))


def reuse_workspace():
    for factor in workspace.values():
        factor.add_(1)


def with_residual(op, x):
    return [x + op(x, leaf())]


def changed_in_place(op, x):
    return [op(x, leaf()).relu_()]


def with_hook(op, x):
    (y := op(x, leaf())).register_hook(lambda grad: 3 * grad)
    return [y]


PROGRAMS = {
    "residual": (lambda f: f, with_residual),
    "one tensor twice": (lambda f: f, lambda op, x: [op(x, x)]),
    "one input from another": (lambda f: f, lambda op, x: [op(x, x.exp())]),
    "a view changed in place": (lambda f: lambda x, w: f(x, w).view(2, 16), changed_in_place),
    "a hook on the output": (lambda f: f, with_hook),
    "one output from another": (
        lambda f: lambda x, w: (y := f(x, w), y.sin(), y, w),
        lambda op, x: op(x, leaf()),
    ),
    "random": (dropped, lambda op, x: [op(x)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_backward_that_is_wrong_only_in_the_program_fails(name, caplog):
    (make, program), gradients = PROGRAMS[name], []
    options = {"reference": make(torch.mul), "contract": Contract(random=name == "random", contiguous=True)}
    for op in (make(Product.apply), watch(make(Product.apply), **options)):
        torch.manual_seed(0)
        backward(*program(op, x := leaf()))
        gradients.append(x.grad)
    assert torch.equal(*gradients) and not any("rerun" in message for message in caplog.messages)
    outputs = program(watch(make(Product.apply), **options), leaf())
    reuse_workspace()
    with pytest.raises(KernelError, match=OWN):
        backward(*outputs)


def test_the_own_backward_is_judged_on_a_gpu():
    require_place("cuda")
    x, factor = (leaf(256, 512, device="cuda") for _ in range(2))
    backward(watch(Product.apply, reference=torch.mul)(x, factor))
    rows = torch.randint(8, (4096,), device="cuda")
    backward(watch(torch.index_select, reference=torch.index_select)(x, 0, rows))
    y = watch(dropped(Product.apply), reference=dropped(torch.mul), contract=Contract(random=True))(x)
    reuse_workspace()
    with pytest.raises(KernelError, match=OWN):
        backward(y)


def test_a_gradient_that_is_cut_only_in_the_program_fails():
    cold = iter([True])
    watched = watch(lambda x, w: (x.detach() if next(cold, False) else x) * w, reference=torch.mul)
    with pytest.raises(KernelError, match="gradient of x"):
        backward(watched(leaf(), leaf()))


def test_sums_in_another_order_raise_no_alarm():
    class Atomic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.repeat(64, 1)

        @staticmethod
        def backward(ctx, grad):
            return sum(grad[torch.randperm(len(grad))])

    backward(watch(Atomic.apply, reference=lambda x: x.repeat(64, 1))(leaf(32)))


class Layer(nn.Linear):
    def __init__(self, way):
        super().__init__(8, 8)
        self.way, self.scale, self.inner = way, 1.0, None

    def forward(self, x):
        if self.way == "checkpoint":
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=True) * self.bias
        self.inner = super().forward(x)
        y = self.scale * self.inner.tanh()
        if self.way == "hook" and y.requires_grad:
            y.register_hook(torch.neg)
        return y


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("way", ["side loss", "checkpoint", "hook", "autocast", "new setting"])
def test_what_a_rerun_cannot_stand_for_raises_no_alarm(way, caplog):
    layer = Layer(way)
    reference, x = copy.deepcopy(layer), leaf()
    watched = watch(layer, reference=reference, contract=Contract(skip="some gradients"), rate=1)
    with torch.autocast("cpu", enabled=way == "autocast"):
        outputs = [watched(x), *([watched(2 * x)] if way == "autocast" else [])]
    if way == "new setting":
        layer.scale = reference.scale = 2.0
    backward(*outputs, *([layer.inner] if way == "side loss" else []))
    assert any("only on a rerun" in message for message in caplog.messages)


def test_only_the_gradients_that_are_asked_for_are_judged():
    def make():
        return watch(lambda x, w: Product.apply(x, w) + w.sin(), reference=lambda x, w: x * w + w.sin())

    x = leaf()
    torch.autograd.grad(make()(x, leaf()).sum(), x, create_graph=True)
    y = make()(x, leaf())
    reuse_workspace()
    with pytest.raises(KernelError, match=OWN):
        torch.autograd.grad(y.sum(), x)


def test_a_dropped_graph_is_freed_at_once():
    watched, x = watch(torch.sin, reference=torch.sin), 2 * leaf()
    gc.disable()
    try:
        y, memory = watched(x), weakref.ref(x.untyped_storage())
        del x, y
        assert memory() is None
    finally:
        gc.enable()


def test_a_batch_of_cotangents_passes_unchecked():
    y = watch(torch.sin, reference=torch.sin)(x := leaf(4))
    assert torch.autograd.grad(y, x, torch.eye(4), is_grads_batched=True)[0].equal(x.cos().diag())
