"""One problem for each seed, from the space that `fuzz` searches. The tests draw from here too."""

import contextlib
import functools
import random

from kernelproof import InputError
from kernelproof.plan.search.space import spaces_of

# Each kind's operation, and the name of its problems' class.
KINDS = {
    "matmul": ("matmul", "Matmul"),
    "grouped_matmul": ("matmul", "GroupedMatmul"),
    "attention": ("attention", "Attention"),
    "conv": ("conv", "Conv"),
    "layer_norm": ("layer_norm", "LayerNorm"),
    "rms_norm": ("rms_norm", "RmsNorm"),
    "group_norm": ("group_norm", "GroupNorm"),
    "batch_norm": ("batch_norm", "BatchNorm"),
}
PLAIN_KEYS = {"m", "n", "k", "batch", "dtype", "out", "layout", "alpha", "beta", "c"}
PLAIN_KEYS |= {"tf32", "acc", "partials", "subnormals"}
PLAIN_TYPES = {"f64", "f32", "f16", "bf16", "i8", "i32"}


@functools.cache
def space_of(kind):
    op, class_name = KINDS[kind]
    return next(each for each in spaces_of([f"{op}:values=usual"]) if each.op.problem_class.__name__ == class_name)


def first_drawn(kind, seed, suits, *, scale=1.0, keys=None):
    """Draw until a problem suits. Usual sizes are raised to the power `scale`, and only `keys` are kept."""
    space, rng = space_of(kind), random.Random(f"{kind} {seed}")
    while True:
        fields = space.new_fields(rng, {}, scale=scale)
        with contextlib.suppress(InputError):  # Keys that do not go together.
            problem = space.problem({key: text for key, text in fields.items() if keys is None or key in keys})
            if suits(problem):
                return problem


def random_of(kind, seed, *, most_values=2**20, without=()):
    """Draw a problem whose check handles about so many values at most."""

    def is_small(problem):
        effort = space_of(kind).effort(problem)
        values = max(effort.solved, effort.products / 16, *(each.size for each in problem.operands.values()))
        return values <= most_values and (kind != "grouped_matmul" or len(problem.groups) <= 16)

    return first_drawn(kind, seed, is_small, keys=space_of(kind).op.schema.keys.keys() - without)


def random_matmul(seed, *, scale=1.0, longest=2**17, most_terms=2**31):
    """Draw alpha·A·B + beta·C in types that need no scales, with its operands anywhere in memory."""

    def suits(problem):
        batch, m, n, k = (max(size, 1) for size in (problem.batch, problem.m, problem.n, problem.k))
        is_small = max(batch, m, n, k) <= longest and batch * m * n * max(k, 16) <= most_terms
        return is_small and {str(problem.dtype), str(problem.out)} <= PLAIN_TYPES

    return first_drawn("matmul", seed, suits, scale=scale, keys=PLAIN_KEYS | space_of("matmul").op.schema.operand_keys)
