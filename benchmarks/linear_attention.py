"""Check flash-linear-attention's chunked kernels against its own recurrent references, and again with results 2% off.

    python benchmarks/linear_attention.py [NAME...] [--device cuda] [--length 1024]

On the CPU, that library's chunked forms in plain torch stand in for its Triton kernels.
"""

import argparse
import gc
import importlib
import time

import kernelproof

HEADS = "[batch,length,heads,dim]"
PLAIN = {"q": f"bf16{HEADS}", "k": f"bf16{HEADS}", "v": "bf16[batch,length,heads,v_dim]"}
# The delta rule is stable only for keys no longer than 1, as its layers make them.
DELTA = PLAIN | {"k": f"bf16{HEADS} -0.2..0.2", "beta": "bf16[batch,length,heads] 0..1"}
DECAY, DECAYS = {"g": "f32[batch,length,heads] -0.5..0"}, {"g": f"f32{HEADS} -0.5..0"}
# For each package: its recurrent reference, its chunked form in torch, the inputs, and settings.
CASES = {
    "linear_attn": ("naive_recurrent_linear_attn", "naive_chunk_linear_attn", PLAIN, {"normalize": False}),
    "simple_gla": ("naive_recurrent_simple_gla", "naive_chunk_simple_gla", PLAIN | DECAY, {}),
    "gla": ("naive_recurrent_gla", None, PLAIN | DECAYS, {}),
    "delta_rule": ("delta_rule_recurrence", None, DELTA, {}),
    "gated_delta_rule": ("naive_recurrent_gated_delta_rule", "naive_chunk_gated_delta_rule", DELTA | DECAY, {}),
    "kda": ("naive_recurrent_kda", "naive_chunk_kda", DELTA | DECAYS, {}),
    "retention": ("naive_retention", None, PLAIN, {}),
}
HEADS_FIRST = ("delta_rule", "retention")  # Their references take the heads before the steps.


def by_position(function, names, settings, *, heads_first=False, factor=1):
    def call(*inputs):
        given = {name: each.transpose(1, 2) if heads_first else each for name, each in zip(names, inputs, strict=True)}
        if function.__name__ == "naive_recurrent_gla":
            given["gk"] = given.pop("g")
        out = function(**given, **settings)
        out = out[0] if isinstance(out, tuple) else out
        out = out if factor == 1 else out.float() * factor
        return (out.transpose(1, 2) if heads_first else out).to(inputs[0].dtype)

    return call


def keep_configs(count):
    """Each config is a variant of the check, and compiling all takes many minutes."""
    from triton.runtime.autotuner import Autotuner

    for each in gc.get_objects():
        if issubclass(type(each), Autotuner):
            each.configs = each.configs[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--configs", type=int, default=1)
    options = parser.parse_args()
    sizes = {"batch": 4, "length": options.length, "heads": 8, "dim": options.dim, "v_dim": options.dim}
    for name in options.names:
        recurrent, in_torch, inputs, settings = CASES[name]
        naive = importlib.import_module(f"fla.ops.{name}.naive")
        if options.device != "cpu":
            chunked = getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
            keep_configs(options.configs)
        elif in_torch:
            chunked = getattr(naive, in_torch)
        else:
            continue
        started = time.perf_counter()
        reference = by_position(getattr(naive, recurrent), inputs, settings, heads_first=name in HEADS_FIRST)
        free = ["batch", "v_dim"] if name in ("retention", "kda") else ["batch", "heads", "v_dim"]
        problem = kernelproof.define(reference, inputs=inputs, sizes=sizes, free=free).at(dtype=options.dtype)
        for factor in (1, 1.02):
            verdict = kernelproof.check(
                by_position(chunked, inputs, settings, factor=factor), problem, device=options.device
            )
            print(f"{name} times {factor}, {time.perf_counter() - started:.1f} s\n{verdict}", flush=True)
            started = time.perf_counter()


if __name__ == "__main__":
    main()
