"""A problem from one of KernelBench's files, which have a class `Model`, `get_init_inputs` and `get_inputs`."""

import functools
from types import ModuleType

import torch

from kernelproof.ops.defined.example.inference import from_example
from kernelproof.ops.defined.problem import Defined, problem_of
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.binding import Binding, as_kernelbench_builds

MODEL = "Model"


def is_kernelbench(module: ModuleType) -> bool:
    return all(callable(getattr(module, name, None)) for name in (MODEL, "get_inputs", "get_init_inputs"))


@functools.lru_cache(4)  # A problem may hold large tensors of its example.
def problem_in(module: ModuleType) -> Defined:
    """It declares what that benchmark allows: the default stream, and TF32 in convolutions."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # Inputs of gigabytes are slow on a CPU.
    advice = "A KernelBench file must run as that benchmark runs it"
    with reference.blamed("'s file", advice=advice):
        with as_kernelbench_builds(device):
            arguments = list(module.get_init_inputs())
        with as_kernelbench_builds(device):
            model, example = getattr(module, MODEL)(*arguments), list(module.get_inputs())
    binding, examples = Binding.of(model, example)
    definition, sizes = from_example(model, binding.made_with(arguments), examples, home={}, is_kernelbench=True)
    for parameter in model.parameters():  # Every call brings its own.
        parameter.data = parameter.data.new_zeros(()).expand(parameter.shape)
    return problem_of(definition, sizes).at(stream="default", tf32_conv=True)
