"""A Llama of 100 million parameters in bfloat16, judged layer by layer: false alarms, faults named, and time.

    python benchmarks/model_layers.py [--part eager|compile|liger|faults|pretrained] [--seeds 0 1] [--tiny]

It needs `transformers`, and `liger_kernel` for that part. Without `--part` it runs the first four.
`--tiny` is a small model for the CPU, where Liger does not run. The exit status is 1 if a verdict is wrong.
"""

import argparse
import copy
import sys
import tempfile
import time
from contextlib import contextmanager
from types import MethodType

import torch
import transformers
from transformers.models.llama import modeling_llama

import optest
from optest.results.settings import settings

FULL = {"vocab_size": 32000, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8}
FULL |= {"num_attention_heads": 12, "num_key_value_heads": 4}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
ONE_BACKWARD = optest.Contract(skip="backward twice")
"""Liger's SwiGLU writes its gradients over its saved inputs."""
TEXT = (
    "A kernel's bug is usually met as a loss that drifts, or a model that answers worse after a kernel is "
    "swapped in. People then bisect with hooks and print statements."
)


def llama(options, seed):
    """The model and its inputs."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**(TINY if options.tiny else FULL))
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))
        ids = torch.randint(config.vocab_size, (2, options.length or (16 if options.tiny else 256)))
    for weight in model.parameters():
        if weight.ndim == 1:  # A norm's ones would hide whether they are used.
            torch.nn.init.normal_(weight, 1, 0.1)
    return model.eval(), {"input_ids": ids, "labels": ids.clone()}


def judge(model, reference, inputs, seed, contract=None):
    """The first failure or None, the records of the checks that passed, and the seconds that each took."""
    records, seconds = [], []
    for check in (optest.check_output, optest.check_grad):
        started = time.perf_counter()
        try:
            records.append(check(model, inputs, reference=reference, seed=seed, contract=contract))
        except optest.KernelError as error:
            return error, records, seconds
        finally:
            seconds.append(time.perf_counter() - started)
    return None, records, seconds


def report_right(title, model, reference, inputs, seed, notes, contract=None):
    error, records, seconds = judge(model, reference, inputs, seed, contract)
    times = " + ".join(f"{s:.1f}" for s in seconds)
    print(f"{title}, seed {seed}: {'FALSE ALARM' if error else 'passes'} in {times} = {sum(seconds):.1f} s")
    for record in records:
        name, share = max(record.layers.items(), key=lambda item: item[1])
        print(
            f"  {record.check}: {len(record.layers)} layers, the closest {name} at {share:.2f}; "
            f"with the whole {record.tolerance_used:.2f}; {record.runs} runs"
        )
        print("".join(f"    {note}\n" for note in record.notes if notes), end="")
    if error:
        print(error)
    return error is None


def eager(model):
    return model


def with_liger(model):
    """Its norms, MLPs and rotary embedding. Liger's own patch of the last would reach the reference too."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama, liger_rotary_pos_emb

    names = ("LlamaRMSNorm", "LlamaMLP")
    before = {name: getattr(modeling_llama, name) for name in names}
    apply_liger_kernel_to_llama(rope=False, fused_linear_cross_entropy=False, model=model)
    vars(modeling_llama).update(before)
    for layer in model.model.layers:
        patch_inside(layer.self_attn, modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb)
    return model


def right_models(title, change, options, contract=None):
    passed = 0
    for seed in options.seeds:
        reference, inputs = llama(options, seed)
        model = change(copy.deepcopy(reference))
        passed += report_right(title, model, reference, inputs, seed, seed == options.seeds[0], contract)
    print(f"{title}: {len(options.seeds) - passed} false alarms in {len(options.seeds)} seeds")
    return passed == len(options.seeds)


@contextmanager
def patched(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def patch_inside(module, owner, name, value):
    """While this one module runs, `owner.name` is `value`."""

    def forward(self, *args, **kwargs):
        with patched(owner, name, value):
            return type(self).forward(self, *args, **kwargs)

    module.forward = MethodType(forward, module)


def norm_epsilon(norm):
    norm.variance_epsilon = 1e-5


def rotary_sign(attention):
    patch_inside(attention, modeling_llama, "rotate_half", lambda x: x.roll(x.shape[-1] // 2, -1))


def mask_off_by_one(attention):
    right = torch.nn.functional.scaled_dot_product_attention

    def peeking(q, k, v, *, attn_mask, is_causal, **rest):
        mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(1)
        return right(q, k, v, attn_mask=mask, **rest)

    patch_inside(attention, torch.nn.functional, "scaled_dot_product_attention", peeking)


def norm_backward_drops_a_term(norm):
    def forward(self, x):
        wide = x.float()
        scale = (wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()
        return self.weight * (wide * scale.detach()).to(x.dtype)

    norm.forward = MethodType(forward, norm)


def silu_backward_drops_a_term(activation):
    activation.forward = lambda x: (x.float() * x.float().sigmoid().detach()).to(x.dtype)


def quick_gelu_for_silu(activation):
    activation.forward = lambda x: x * (1.702 * x).sigmoid()


def gate_and_up_swapped(mlp):
    mlp.forward = MethodType(
        lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x)), mlp
    )


def last_term_of_a_product_dropped(linear):
    linear.forward = MethodType(lambda self, x: x[..., :-1] @ self.weight[:, :-1].T, linear)


def rotary_base(rotary):
    def forward(self, x, position_ids):
        with patched(self, "inv_freq", self.inv_freq**1.01):
            return type(self).forward(self, x, position_ids)

    rotary.forward = MethodType(forward, rotary)


def weight_gradient_misses_a_token(linear):
    def forward(self, x):
        return torch.cat([x[:, :-1] @ self.weight.T, x[:, -1:] @ self.weight.detach().T], 1)

    linear.forward = MethodType(forward, linear)


FAULTS = [
    (norm_epsilon, "model.layers.0.input_layernorm"),
    (rotary_sign, "model.layers.{middle}.self_attn"),
    (mask_off_by_one, "model.layers.{last}.self_attn"),
    (quick_gelu_for_silu, "model.layers.{last}.mlp.act_fn"),
    (gate_and_up_swapped, "model.layers.{middle}.mlp"),
    (last_term_of_a_product_dropped, "model.layers.{middle}.self_attn.k_proj"),
    (rotary_base, "model.rotary_emb"),
    (norm_backward_drops_a_term, "model.layers.{middle}.post_attention_layernorm"),
    (silu_backward_drops_a_term, "model.layers.0.mlp.act_fn"),
    (weight_gradient_misses_a_token, "model.layers.{last}.self_attn.o_proj"),
]


def report_fault(plant, name, reference, inputs, seed):
    model = copy.deepcopy(reference)
    plant(model.get_submodule(name))
    error, _, seconds = judge(model, reference, inputs, seed)
    named = error is not None and error.findings[0].layer == name and "too: " not in str(error)
    verdict = "named" if named else "MISSED" if error is None else "MISNAMED"
    hidden = "; the whole passes" if "passes as a whole" in str(error) else ""
    print(f"{plant.__name__} in {name}: {verdict} in {sum(seconds):.1f} s{hidden}")
    if error:
        print(f"  {str(error).splitlines()[0] if named else error}")
    return named


def faults(options):
    reference, inputs = llama(options, 0)
    depth, chosen = len(reference.model.layers), options.faults or range(len(FAULTS))
    named = sum(
        report_fault(plant, name.format(middle=depth // 2, last=depth - 1), reference, inputs, 0)
        for plant, name in (FAULTS[k] for k in chosen)
    )
    print(f"faults: {named} of {len(chosen)} named to their layer")
    return named == len(chosen)


def pretrained(options):
    """Trained weights have outliers that random ones lack."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=getattr(torch, options.dtype)
    )
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids
    model, inputs = model.to(options.device), {"input_ids": ids.to(options.device)}
    return report_right(options.model, copy.deepcopy(model), model, inputs, 0, True)


PARTS = {
    "eager": lambda options: right_models("eager", eager, options),
    "compile": lambda options: right_models("torch.compile", torch.compile, options),
    "liger": lambda options: right_models("Liger", with_liger, options, ONE_BACKWARD),
    "faults": faults,
    "pretrained": pretrained,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--part", choices=PARTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--faults", type=int, nargs="+", choices=range(len(FAULTS)), help="only these")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a pretrained one")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--length", type=int, help="of each of the two sequences")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    sys.stdout.reconfigure(line_buffering=True)
    where = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print(f"On {where}, with torch {torch.__version__} and transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as settings.case_dir:
        right = [PARTS[part](options) for part in ([options.part] if options.part else list(PARTS)[:4])]
    if options.device == "cuda":
        print(f"Peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
