"""Check the floating-point operators of PyTorch's OpInfo database against themselves, from their sample inputs.

    python benchmarks/opinfo.py [--dtype float32] [--samples 2] [NAME...]

It needs `expecttest`. An operator passes if each of its largest samples does.
"""

import argparse
import collections
import multiprocessing
import traceback
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import kernelproof


def size(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    sizes = [each.numel() for each in leaves if isinstance(each, torch.Tensor)]
    return sum(sizes) if all(sizes) else 0


def outcome(op, sample):
    def function(first, arguments, keywords):
        return op(first, *arguments, **keywords)

    try:
        problem = kernelproof.define(function, example=(sample.input, sample.args, sample.kwargs))
        verdict = kernelproof.check(function, problem)
    except kernelproof.InputError as error:
        return "refused", str(error)
    except Exception:
        return "error", traceback.format_exc()
    if verdict.reason.startswith("inconclusive"):
        return "inconclusive", verdict.reason
    return str(verdict.outcome), str(verdict)


def of_operator(number, dtype, count):
    torch.manual_seed(0)
    samples = sorted(filter(size, op_db[number].sample_inputs("cpu", dtype)), key=size)[-count:]
    outcomes = (outcome(op_db[number], sample) for sample in samples)
    return next((each for each in outcomes if each[0] != "passed"), ("passed" if samples else "no-sample", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, counts = getattr(torch, options.dtype), collections.Counter()
    kernelproof.assert_matches(torch.ones(9), torch.exp, torch.zeros(9))  # It imports what every child needs.
    for number, op in enumerate(op_db):
        if dtype not in op.supported_dtypes("cpu") or (options.names and op.full_name not in options.names):
            continue
        # Some operators do not check their arguments, and so end the process when they are tried at other sizes.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            try:
                word, text = child.submit(of_operator, number, dtype, options.samples).result()
            except BrokenProcessPool:
                word, text = "crashed", ""
        counts[word] += 1
        print(word, op.full_name, text.replace("\n", "\n    "), flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
