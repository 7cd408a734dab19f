"""Check a library on random matmuls, and put each failure to a plain fp64 product of the very same operands.

python benchmarks/false_alarms.py --backend torch --device cuda --count 5000
"""

import argparse
import collections
import functools
import sys

import numpy as np
from random_problems import random_matmul

import kernelproof
from kernelproof.backends import load_backend


def wide(array):
    return array.astype(np.float64) if isinstance(array, np.ndarray) else array.double().cpu().numpy()


def plain_findings(kernel, problem, **options):
    """Run the check again, and judge each call with none of its expansion, intervals or comparison.

    An output counts as really wrong in three cases only. It is beyond the textbook bound on |A||B|. Or its terms are
    whole numbers that every order adds exactly, and it is not the true sum, rounded once. Or it is over two roundings
    off, in a result that is bit for bit the rounded product plus C. Where fp64 itself overflows, it is no judge.
    """
    arithmetic, findings = problem.arithmetic, []
    growth = 2 * (problem.k + 4)
    if not (problem.inputs[0].broadcasts(2) and problem.inputs[1].broadcasts(1)):  # The terms' signs are random.
        growth = min(growth, 8 * (problem.k + 4) ** 0.5)

    @functools.wraps(kernel)
    def spy(a, b, **keywords):
        x, y, c = wide(a), wide(b), wide(keywords["c"]) if arithmetic.beta else 0.0
        returned = kernel(a, b, **keywords)
        got = wide((returned if isinstance(returned, dict) else keywords)["out"])
        with np.errstate(all="ignore"):
            product = arithmetic.alpha * (x @ y) if arithmetic.alpha else np.zeros_like(got)
            true, out = product + arithmetic.beta * c, arithmetic.out
            size = abs(arithmetic.alpha) * (abs(x) @ abs(y)) + abs(arithmetic.beta * c)
            slack = (growth * arithmetic.narrowest.roundoff + 2.0**-9 * arithmetic.tf32) * size
            whole = all((part == np.rint(part)).all() for part in (x, y, 2 * arithmetic.alpha, 2 * arithmetic.beta * c))
            slack = np.where(~np.isfinite(true) | (whole & (2 * size < 2.0**arithmetic.narrowest.precision)), 0, slack)
            low, high = out.round(true - slack), out.round(true + slack)
            wrong = ~(((low <= got) & (got <= high)) | (np.isnan(true) & np.isnan(got)))
            wrong &= ~(np.isinf(size) & np.isfinite(x).all(-1)[..., None] & np.isfinite(y).all(-2)[..., None, :])
            is_narrower = not out.is_integer and out.precision < arithmetic.narrowest.precision
            if is_narrower and arithmetic.beta and (got == out.round(out.round(product) + arithmetic.beta * c)).all():
                wrong |= np.isfinite(got) & (abs(got - true) > 2 * out.roundoff * abs(true) + out.smallest)
        if wrong.any():
            findings.append(f"{wrong.sum()} wrong, as {float(got[wrong][0])!r} for {float(true[wrong][0])!r}")
        return returned

    kernelproof.check(spy, str(problem), **options)
    return findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=2000, help="problems to check; unsupported ones do not count")
    parser.add_argument("--first", type=int, default=0, help="the first problem's seed")
    args = parser.parse_args()
    backend = load_backend(args.backend)
    limits = {"most_terms": 2**28} if args.device == "cpu" else {"scale": 1.3, "most_terms": 2**36}
    counts, seed, longest = collections.Counter(), args.first, 0
    while counts.total() - counts["unsupported"] < args.count:
        problem, options = (
            random_matmul(seed, **limits),
            {"device": args.device, "arrays": backend.arrays, "seed": seed},
        )
        seed += 1
        try:
            kernel = backend.variant_for(problem, args.device != "cpu").kernel
        except kernelproof.Unsupported:
            counts["unsupported"] += 1
            continue
        verdict = kernelproof.check(kernel, str(problem), **options)
        outcome = str(verdict.outcome)
        if outcome == "failed":
            findings = plain_findings(kernel, problem, **options) if verdict.wrong else []
            outcome = "failed, confirmed in fp64" if findings else "failed, NOT CONFIRMED"
            if verdict.reason.startswith("the kernel raised"):
                outcome = "the library raised"
            print(
                f"{outcome}: {problem} --seed {options['seed']}\n  {verdict.reason}; {verdict.cause}\n  {findings[:1]}",
                flush=True,
            )
        counts[outcome] += 1
        longest = max(longest, problem.k * verdict.passed)
    print(f"{dict(counts)}; K up to {longest}")
    return bool(counts["failed, NOT CONFIRMED"])


if __name__ == "__main__":
    sys.exit(main())
