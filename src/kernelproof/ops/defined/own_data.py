"""The problem of `assert_matches`: one call, on the caller's own values."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from kernelproof.errors import InputError
from kernelproof.numerics.arrays import Arrays
from kernelproof.ops.base import Lazy
from kernelproof.ops.defined.bound.ranking import open_order, ranking_of
from kernelproof.ops.defined.bound.unspecified import RANKING_STEPS
from kernelproof.ops.defined.checking.samples import Calls
from kernelproof.ops.defined.draws.structured import Kept
from kernelproof.ops.defined.example.inference import device_of_example, plain_inputs, require_whole_numbers
from kernelproof.ops.defined.probing.contents import Contents, share_memory, watching
from kernelproof.ops.defined.probing.followers import pairing_of
from kernelproof.ops.defined.probing.probe import OnlyTorch
from kernelproof.ops.defined.probing.signature import Signature, as_ranked, described
from kernelproof.ops.defined.problem import Defined, problem_of
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.binding import Binding
from kernelproof.ops.defined.spec.calls import listed
from kernelproof.ops.defined.spec.definition import Definition, check_arguments
from kernelproof.ops.defined.spec.own_operators import CalledFunctions
from kernelproof.ops.defined.spec.tensors import imported
from kernelproof.ops.defined.tape.operators import is_elementary
from kernelproof.ops.defined.tape.steps import Tape
from kernelproof.ops.sample import Sample, Sampling

_ADVICE = "The reference is called with the arguments that follow it in your call"


class OwnData(Defined):
    """A problem whose inputs are all kept. Its reference runs where they lie, and is not tried on other values."""

    @property
    def signature(self) -> Signature:
        return self._first_run[0]

    def may_be_zero(self, output: str) -> bool:
        return output in self._first_run[1] or super().may_be_zero(output)

    def in_file(self) -> None:
        return None

    def __str__(self) -> str:
        arguments = ", ".join(f"{each.format}[{','.join(each.dims)}]" for each in self.specs if not each.is_parameter)
        return f"{self.name}({arguments})"

    @property
    def _first_run(self) -> tuple[Signature, set[str]]:
        known = self.definition.signatures
        if not known:
            known[None] = _first_run(self.definition)
        return known[None]  # type: ignore[no-any-return]


def own_problem(
    actual: object, function: Callable[..., Any], arguments: Sequence[Any], declared: Mapping[str, object]
) -> tuple[Defined, object, str]:
    """The problem, the result as torch's tensors, and the device."""
    check_arguments(function, {}, {}, needs_inputs=False)
    binding, examples = Binding.of(function, arguments)
    given, has_f64 = actual, any(each.dtype is torch.float64 for each in examples.values())
    actual = tree_map(functools.partial(_as_tensor, has_f64=has_f64), actual)
    device, bound = device_of_example(examples), binding.bind(function)
    actual = tree_map(lambda each: each.detach().to(device) if isinstance(each, Tensor) else each, actual)
    pairs = zip(tree_leaves(given), tree_leaves(actual), strict=True)
    numbers = {id(tensor) for value, tensor in pairs if type(value) in (bool, int, float)}

    def fitted(result: object, like: object) -> object:
        if id(like) in numbers and isinstance(result, Tensor) and isinstance(like, Tensor) and result.numel() == 1:
            return result.reshape(()).to(like.dtype)
        return _narrowed(result, like)

    @functools.wraps(bound)
    def narrowed(*inputs: Tensor) -> Any:
        """A reference may leave its result in a wider type than the kernel's."""
        results = bound(*inputs)
        if isinstance(results, Mapping) and isinstance(actual, Mapping):
            return {key: fitted(each, actual.get(key)) for key, each in results.items()}
        return list(map(fitted, listed(results), [*listed(actual), *[None] * len(listed(results))]))

    plain = plain_inputs(binding, examples).values()
    require_whole_numbers(examples)
    inputs = [replace(each, make=Kept(examples[each.name], each.dims), layout=None) for each in plain]
    definition = Definition.of(narrowed, inputs, {}, free=(), mutates=(), clobbers=examples, backward=False, home={})
    problem = problem_of(definition, {}, OwnData, Lazy(f"{__name__}:one_sample")).at(**declared)
    originals = zip(examples, binding.arrays_in(arguments), strict=False)
    _require_intact_inputs(definition, given, examples, {n: x for n, x in originals if isinstance(x, np.ndarray)})
    return problem, actual, device


def one_sample(problem: Defined, xp: Arrays, sampling: Sampling) -> Iterator[Sample]:
    yield Calls(problem, xp, sampling).sample("", 0, 0)


def _require_intact_inputs(
    definition: Definition, actual: object, examples: Mapping[str, Tensor], originals: Mapping[str, np.ndarray]
) -> None:
    """Refuse a result that lies where the reference gets its values from, as after a kernel that works in place.

    The reference would start from the kernel's result, and a ReLU of zeros is zeros. `originals` has the inputs that
    came as NumPy's arrays.
    """
    copies = {name: each.to(device_of_example(examples), copy=True) for name, each in examples.items()}
    inputs = {name: Contents(each) for name, each in copies.items()}
    # A reference may also close over the tensor that the kernel wrote to.
    held = {id(each): Contents(each) for each in listed(actual) if _is_dense(each)}
    with reference.blamed(advice=_ADVICE), watching([*inputs.values(), *held.values()]):
        ran = reference.run(definition, copies, ())
    if ran.call.keys and isinstance(actual, Mapping):
        actual = [actual.get(key) for key in ran.call.keys]
    for result, expected in zip(listed(actual), ran.outputs.values(), strict=False):
        array = result if isinstance(result, np.ndarray) else imported(result)
        if not (isinstance(array, np.ndarray) or _is_dense(array)):
            continue
        sources = {
            f"the input {name}": inputs[name]
            for name, example in examples.items()
            if share_memory(array, originals.get(name, example))
        }
        if id(result) in held:
            sources["a tensor that the reference closes over"] = held[id(result)]
        for what, contents in sources.items():
            is_rightly_a_view = contents.lie_in(expected) and not contents.is_written
            is_used = contents.is_read or any(map(contents.lie_in, ran.outputs.values()))
            if is_used and not is_rightly_a_view:
                raise InputError(
                    f"the result shares its memory with {what}, so the reference would start from what the kernel "
                    "wrote there; clone that input before you call the kernel, and give the clone to the reference"
                )


def _is_dense(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _first_run(definition: Definition) -> tuple[Signature, set[str]]:
    """The signature, and the outputs that hold nothing but zeros."""
    examples = {each.name: each.make.example for each in definition.inputs if isinstance(each.make, Kept)}
    device = device_of_example(examples)

    def copies() -> dict[str, Tensor]:
        return {name: each.to(device, copy=True) for name, each in examples.items()}

    with reference.blamed(advice=_ADVICE), OnlyTorch():
        with CalledFunctions() as called:
            ran = reference.run(definition, copies(), ())
        signature = Signature(described(ran), ran.call.keys)
        if not called.names.isdisjoint(("argsort", *RANKING_STEPS)):
            signature = _with_rankings(signature, definition, copies())
        if signature.open_order and definition.pairing is None:
            pairing = pairing_of(signature.outputs, lambda: reference.run(definition, copies(), ()).outputs)
            signature = replace(signature, pairing=pairing)
    return signature, {name for name, each in ran.outputs.items() if not each.double().any()}


def _with_rankings(signature: Signature, definition: Definition, inputs: Mapping[str, Tensor]) -> Signature:
    """Mark the outputs that come straight from a top-k or a sort, which only a tape shows."""
    tape = Tape(next(iter(inputs.values())).device, is_elementary)
    for each in inputs.values():
        tape.input(each)
    with tape:
        results = reference.run(definition, inputs, ()).outputs.values()
    rankings = [ranking_of(tape.steps, tape.slot(each)) for each in results]
    outputs = tuple(map(as_ranked, signature.outputs, rankings))
    return replace(signature, outputs=outputs, open_order=open_order(tape.steps))


def _as_tensor(value: object, *, has_f64: bool) -> object:
    """A Python number has lost its type. It counts as f32 if that holds it, unless an argument is of f64."""
    if isinstance(value, np.generic | np.ndarray):  # NumPy sums unsigned integers in u64, and torch in i64.
        return imported(np.asarray(value, np.int64 if value.dtype == np.uint64 else None))
    if not isinstance(value, int | float):
        return imported(value)
    wide = torch.tensor(value, dtype=torch.float64)
    return wide.float() if isinstance(value, float) and not has_f64 and wide.float() == wide else wide


def _narrowed(result: object, like: object) -> object:
    """Cast a result to the kernel's narrower type, unless integers would overflow there as the kernel's may have."""
    if not (isinstance(result, Tensor) and isinstance(like, Tensor) and like.itemsize < result.itemsize):
        return result
    if like.is_floating_point() != result.is_floating_point():
        return result
    narrowed = result.to(like.dtype)
    return narrowed if like.is_floating_point() or narrowed.to(result.dtype).equal(result) else result
