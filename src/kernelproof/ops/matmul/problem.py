"""A matmul problem: its keys and its operands."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, Self

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import Arithmetic, default_accumulator
from kernelproof.numerics.formats import F32, I32, PACKED_F4, PACKED_F6, Format, parse_format
from kernelproof.numerics.packing import SWIZZLES, padded_shape
from kernelproof.numerics.tensor_spec import TensorSpec, Triple, matrices, tensor
from kernelproof.ops import meanings
from kernelproof.ops.base import Op, Problem, values_key
from kernelproof.ops.key_values import (
    MOST_ELEMENTS,
    Views,
    accepts,
    choice,
    parse_bounds,
    parse_count,
    parse_groups,
    parse_optional_format,
    parse_scalar,
    parse_switch,
    spell,
)
from kernelproof.ops.matmul import strides
from kernelproof.ops.matmul.arithmetic import check_arithmetic, default_output
from kernelproof.ops.matmul.epilogue import ACTIVATIONS, DEFAULT_CLAMP, Epilogue
from kernelproof.ops.matmul.scaling import MODES, TILE, Scaling
from kernelproof.ops.matmul.strides import MEMORY_KEYS, Steps, parse_layout, parse_ld, parse_views
from kernelproof.ops.schema import Derived, Values, key, same_as

_TF32 = "tf32"  # As a value of dtype, it stands for dtype=f32,tf32=1.
_PACKED = {"f4": PACKED_F4, "f6": PACKED_F6}
_LETTERS = {"a": "a", "b": "b", "c": "c", "out": "d"}  # Of each matrix, in its keys.
_RARE_KEYS = frozenset({"dtype_b", "groups", "group_axis", "scale", "scale_b", "swizzle", "pack", "alpha_vector"})
_RARE_KEYS |= frozenset({"sparse", *Epilogue._fields})


class Overlap(InputError):
    """The batches of an operand share memory."""


@accepts("a type, or `tf32`")
def _parse_dtype(text: str) -> Format | str:
    if text in ("i4", "int4", "u4", "uint4"):
        raise InputError(
            f"only B, the weights, can be 4-bit integers; give A a 16-bit type, as in dtype=bf16,dtype_b={text}"
        )
    return _TF32 if text in ("tf32", "xf32") else parse_format(text)


def _memory_keys(operand: str) -> tuple[Any, ...]:
    """A matrix's leading dimension, batch stride, offset and views. None is the least value."""
    return (
        key(parse_ld, "The leading dimension of X, in elements. Without it, X is dense.", None, operand=operand),
        key(parse_ld, "The batch stride of X, in elements. 0 broadcasts X.", None, operand=operand),
        key(parse_count, meanings.OFFSET_X, 0, operand=operand),
        key(parse_views, meanings.VIEW_X, Views(), operand=operand),
    )


class Matmul(Problem):
    """A matmul computes `D = scale_d·act(alpha·alpha_vector·A·B + beta·scale_c·C + bias)` for a batch of matrices.

    By default, that is just `D = A·B`. docs/reference/problems.md explains the layouts, scales and epilogues.
    """

    positional = ("a", "b")
    kernel_names_every_output = True

    m: int = key(parse_count, meanings.M)
    n: int = key(parse_count, meanings.N)
    k: int = key(parse_count, meanings.K)
    dtype: Format = key(_parse_dtype, "The type of A. `tf32` is short for `dtype=f32,tf32=1`.", F32, always_shown=True)
    dtype_b: Format = key(parse_format, "The type of B. Floating types up to f32 can be mixed.", same_as("dtype"))
    batch: int = key(parse_count, "The number of matmuls in the batch.", 1)
    groups: None = key(parse_groups, "The size of each group, which makes this a grouped matmul.", None)
    group_axis: None = key(choice("m", "k"), "The axis that `groups` splits.", None)
    out: Format = key(
        parse_format,
        "The type of C and D: a floating type of 8 bits or more. For i8 inputs it is `i32`, `i8` (which saturates), "
        "`f32`, `f16` or `bf16`.",
        Derived(lambda values: default_output(values["dtype"]), "as `dtype`; `i32` for i8, and `bf16` for FP6 and FP4"),
    )
    layout: str = key(
        parse_layout, "The memory order of A, B, C and D: `n` is row-major, and `t` is column-major.", "nn"
    )
    alpha: float = key(parse_scalar, "The factor of A·B. With `out=i32` it must be a whole number.", 1.0)
    beta: float = key(parse_scalar, "The factor of C. With `out=i32` it must be a whole number.", 0.0)
    c: str = key(
        choice("none", "separate", "inplace"),
        "Whether C is absent, a buffer of its own, or the same buffer as D.",
        Derived(lambda values: "separate" if values["beta"] else "none", "`none` if `beta` is 0, else `separate`"),
    )
    scale: str = key(choice(*MODES), "Which elements of A share a scale in the input `scale_a`.", "none")
    scale_b: str = key(choice(*MODES), "Which elements of B share a scale in the input `scale_b`.", same_as("scale"))
    swizzle: str = key(choice("none", *SWIZZLES), "The order in which MX and NVFP4 scales are stored.", "none")
    pack: bool = key(parse_switch, "Pack FP4 and FP6 inputs into bytes along K. This needs `layout=nt`.", False)
    sparse: str = key(choice("none", "a", "b"), "The input that has 2:4 sparsity along K.", "none")
    alpha_vector: bool = key(parse_switch, "Add an input of this name, with an f32 factor for each row of A·B.", False)
    scale_c: bool = key(parse_switch, "Add an input of this name, an f32 scalar that multiplies C.", False)
    scale_d: bool = key(parse_switch, "Add an input of this name, an f32 scalar that multiplies the result.", False)
    bias: Format | None = key(
        parse_optional_format, "Add a bias of this type. With `dbias`, it is that output's type.", None
    )
    bias_axis: str = key(choice("m", "n"), "The bias has a value for each row (`m`) or each column (`n`).", "n")
    act: str = key(choice(*ACTIVATIONS), "The activation function.", "none")
    clamp: tuple[float, float] = key(parse_bounds, "The limits of `act=clamp`.", DEFAULT_CLAMP)
    aux: Format | None = key(
        parse_optional_format, "Add an output of this name and type, which holds the activation's argument.", None
    )
    backward: bool = key(
        parse_switch,
        "Make `aux` an input, and multiply the sum by the activation's slope at `aux`, in place of the activation.",
        False,
    )
    dbias: str = key(
        choice("none", "d", "a", "b"),
        "Replace the bias by an output of this name: the sums of D for each index of `bias_axis`, or the sums of A or "
        "of B along K.",
        "none",
    )
    amax: bool = key(parse_switch, "Add an output of this name: the largest magnitude before `scale_d`.", False)
    saturate: bool = key(
        parse_switch,
        "A result that overflows must become the type's largest value, and not Inf or NaN.",
        Derived(lambda values: values["out"].kind == "f8", "`1` for an FP8 output, else `0`"),
    )
    tf32: bool = key(parse_switch, meanings.TF32, False)
    acc: Format = key(
        parse_format,
        "The accumulator's type. `f16` or `bf16` declares sums in the input's own type, `f32` declares that i8 "
        "products are added in f32, and `f64` demands more than the default.",
        Derived(lambda values: default_accumulator(values["dtype"]), "`f32`; `f64` for f64, and `i32` for i8"),
    )
    fast_acc: bool = key(parse_switch, meanings.FAST_ACC, False)
    partials: Format = key(parse_format, meanings.PARTIALS, same_as("acc"))
    subnormals: str = key(choice("keep", "flush"), meanings.SUBNORMALS, "keep")
    infinities: str = key(
        choice("saturate", "keep"),
        "`keep` declares that a saturating output saturates only finite results.",
        "saturate",
    )
    value_range: str = values_key()
    lda, stride_a, offset_a, view_a = _memory_keys("a")
    ldb, stride_b, offset_b, view_b = _memory_keys("b")
    ldc, stride_c, offset_c, view_c = _memory_keys("c")
    ldd, stride_d, offset_d, view_d = _memory_keys("out")

    def __init__(self, op: Op, values: Values) -> None:
        super().__init__(op, values)
        dtypes = values["dtype"], values["dtype_b"]
        packed = [values["pack"] and fmt.kind in _PACKED for fmt in dtypes]
        self.scalings = (
            Scaling(values["scale"], values["swizzle"], values["alpha_vector"], packed[0], values["sparse"]),
            Scaling(values["scale_b"], values["swizzle"], False, packed[1], values["sparse"]),
        )
        self.arithmetic = Arithmetic(
            dtypes,
            out=values["out"],
            acc=values["acc"],
            partials=values["partials"],
            tf32=values["tf32"],
            may_flush=values["subnormals"] == "flush",
            may_truncate=values["rounding"] == "truncate",
            alpha=values["alpha"],
            beta=values["beta"],
            may_keep_inf=values["infinities"] == "keep",
            fast_acc=values["fast_acc"],
            scaled_inputs=self.scalings[0].scales + self.scalings[1].scales,
        )
        if values["dbias"] in ("a", "b") or not values["bias"]:
            values["bias_axis"] = "n"
        self.epilogue = Epilogue(*[values[name] for name in Epilogue._fields])

    @classmethod
    def from_given(cls, op: Op, given: Values) -> Self:
        if given.get("dtype") == _TF32:
            given = {"tf32": True, **given, "dtype": F32}
        problem = super().from_given(op, given)
        if problem.c != "separate":
            for name, instead in zip(MEMORY_KEYS["c"], MEMORY_KEYS["d"], strict=True):
                if name in given:
                    raise InputError(f"{name} describes a separate C, and there is none; for the output give {instead}")
        return problem

    def validate(self) -> None:
        if self.group_axis is not None:
            raise InputError("group_axis needs groups, as in groups=3+0+5")
        if self.pack and not any(scaling.packed for scaling in self.scalings):
            raise InputError("pack=1 is for FP4 and FP6 inputs; leave it out")
        check_arithmetic(self.arithmetic, self.scalings, saturate=self.saturate)
        if self.infinities == "keep" and not self.saturate:
            raise InputError("infinities=keep is for an output that saturates; leave it out")
        self.epilogue.check(self.arithmetic, self.batch)
        if self.scale_c and self.c == "none":
            raise InputError("scale_c=1 scales C, and there is none; give beta, or leave it out")
        if self.c == "none" and self.beta:
            raise InputError(f"c=none contradicts beta={spell(self.beta)}; leave one of them out")
        if self.c != "separate":
            letters = strides.full_layout(self.layout)
            self.values["layout"] = strides.shortest_layout(letters[:2] + letters[3] * 2)
        for name in self._in_memory:
            strides.normalise(self.values, *self._memory[name])
        self._check_memory()
        if self.values["sparse"] != "none":
            self._check_sparsity()

    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        fields = super().fields(defaults=defaults)
        if defaults:
            del fields["groups"], fields["group_axis"]
            for name, letter in _LETTERS.items():
                own, steps = MEMORY_KEYS[letter], self.steps(name)
                source = MEMORY_KEYS[self._memory[name][0]]
                fields |= {own.ld: str(steps.line), own.stride: str(steps.batch)}
                fields |= {own.offset: fields[source.offset], own.view: fields[source.view]}
        return fields

    def matches(self, wanted: Mapping[str, Collection[str]]) -> bool:
        if self.tf32 and "dtype" in wanted:  # It is a type of its own here, unless the key tf32 is named.
            names = (_TF32, "f32") if "tf32" in wanted else (_TF32,)
            wanted = {**wanted, "dtype": ["f32" for name in names if name in wanted["dtype"]]}
        return super().matches(wanted)

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        is_narrow = "dtype" in wanted and self.dtype.kind in ("f8", "f6", "f4")
        is_wanted = is_narrow or not _RARE_KEYS.isdisjoint(wanted) or _RARE_KEYS.isdisjoint(self.fields())
        is_wanted = is_wanted and (self.sparse == "none" or "sparse" in wanted)
        return is_wanted and super().is_asked_for(wanted)

    def is_column_major(self, matrix: str) -> bool:
        return self._memory[matrix][2]

    def steps(self, matrix: str) -> Steps:
        return strides.steps_of(self.values, *self._memory[matrix])

    def views(self, matrix: str) -> Views:
        views: Views = self.values[MEMORY_KEYS[self._memory[matrix][0]].view]
        return views

    @functools.cached_property
    def operands(self) -> dict[str, TensorSpec]:
        """All operands by name, with C whether or not there is one."""
        return self._matrices | {spec.name: spec for spec in (*self.inputs, *self.outputs)}

    @functools.cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        inputs = [self._matrices[name] for name in self._in_memory[:-1]]
        inputs += [
            self._scales(side) for side, scaling in zip("ab", self.scalings, strict=True) if scaling.mode != "none"
        ]
        if self.alpha_vector:
            inputs.append(tensor("alpha_vector", F32, {"m": self.m}))
        inputs += [tensor(name, F32, {}) for name in ("scale_c", "scale_d") if self.values[name]]
        if self.aux and self.backward:
            inputs.append(self._aux(self.aux))
        if self.bias and self.epilogue.adds_bias:
            inputs.append(self._vector("bias", self.bias, self.bias_axis))
        return tuple(inputs)

    @functools.cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        outputs = [self._matrices["out"]]
        if self.aux and not self.backward:
            outputs.append(self._aux(self.aux))
        if self.amax:
            outputs.append(tensor("amax", F32, {}))
        if self.bias and self.dbias != "none":
            outputs.append(self._vector("dbias", self.bias, {"a": "m", "b": "n", "d": self.bias_axis}[self.dbias]))
        return tuple(outputs)

    @property
    def in_place(self) -> Mapping[str, str]:
        return {"out": "c"} if self.c == "inplace" else {}

    @property
    def scalars(self) -> dict[str, object]:
        number = int if self.out is I32 else float
        scalars: dict[str, object] = {}
        if self.alpha != 1:
            scalars["alpha"] = number(self.alpha)
        if self.c != "none":
            scalars["beta"] = number(self.beta)
        if self.act != "none":
            scalars["act"] = self.act
        if self.act == "clamp":
            scalars["clamp"] = self.clamp
        if self.sparse != "none":
            scalars["sparse"] = self.sparse
        return scalars

    @property
    def longest_dot_product(self) -> int:
        return self.k

    def may_shift(self, batch_key: str) -> bool:
        return batch_key != "m" or (self.scale != "128x128" and self.swizzle == "none")

    def may_be_zero(self, output: str) -> bool:
        if output == "dbias" and self.dbias != "d":
            return not self.k
        has_product = bool(self.k and self.alpha)
        if not self.output.size or not (has_product or self.beta or self.epilogue.adds_bias):
            return True
        return self.act != "none" and not has_product  # A few values can all be cut off.

    @property
    def _in_memory(self) -> tuple[str, ...]:
        """The matrices that have memory of their own."""
        return ("a", "b", "c", "out") if self.c == "separate" else ("a", "b", "out")

    @functools.cached_property
    def _memory(self) -> dict[str, tuple[str, Triple, bool]]:
        """Each matrix's letter in its keys, its stored shape, and whether it is column-major."""
        shapes, layout = self._stored_shapes(), dict(zip("abcd", strides.full_layout(self.layout), strict=True))
        letters = _LETTERS if self.c == "separate" else _LETTERS | {"c": "d"}
        return {name: (letter, shapes[letter], layout[letter] == "t") for name, letter in letters.items()}

    def _stored_shapes(self) -> dict[str, Triple]:
        """A packed K counts bytes."""
        batch, m, n, k = self.batch, self.m, self.n, self.k
        lengths = []
        for fmt, scaling in zip(self.arithmetic.dtypes, self.scalings, strict=True):
            if scaling.packed and k * fmt.bits % 8:
                raise InputError(
                    f"with pack=1, k={k} fills no whole bytes; give a multiple of 2 for FP4, or of 4 for FP6"
                )
            lengths.append(k * fmt.bits // 8 if scaling.packed else k)
        return {"a": (batch, m, lengths[0]), "b": (batch, lengths[1], n), "c": (batch, m, n), "d": (batch, m, n)}

    @functools.cached_property
    def _matrices(self) -> dict[str, TensorSpec]:
        pairs = zip(self.arithmetic.dtypes, self.scalings, strict=True)
        formats = [_PACKED[fmt.kind] if scaling.packed else fmt for fmt, scaling in pairs]
        specs = {}
        for name, fmt in zip(_LETTERS, (*formats, self.out, self.out), strict=True):
            letter, shape, column_major = self._memory[name]
            steps = strides.strides_of(self.values, letter, shape, column_major)
            specs[name] = matrices(name, fmt, shape, steps, self.values[MEMORY_KEYS[letter].offset])
        return specs

    def _scales(self, side: str) -> TensorSpec:
        scaling, length = (self.scalings[0], self.m) if side == "a" else (self.scalings[1], self.n)
        name, fmt, batch = f"scale_{side}", scaling.format, self.batch
        if scaling.mode == "tensor":
            return tensor(name, fmt, {})
        rows, blocks = -(-length // TILE) if scaling.mode == "128x128" else length, scaling.columns(self.k)
        if scaling.swizzle != "none":
            entries = {"entry": math.prod(padded_shape(scaling.swizzle, rows, blocks))}
            return tensor(name, fmt, entries if batch == 1 else {"batch": batch, **entries})
        step, line = max(rows * blocks, 1), max(blocks, 1)  # K is the contiguous axis of both.
        if side == "a":
            return matrices(name, fmt, (batch, rows, blocks), (step, line, 1))
        return matrices(name, fmt, (batch, blocks, rows), (step, 1, line))

    def _aux(self, fmt: Format) -> TensorSpec:
        """A contiguous matrix in the order of the output."""
        m, n, (_, row_stride, column_stride) = self.m, self.n, self._matrices["out"].folded_strides
        steps = (1, max(m, 1)) if abs(row_stride) < abs(column_stride) else (max(n, 1), 1)
        return matrices("aux", fmt, (self.batch, m, n), (max(m * n, 1), *steps))

    def _vector(self, name: str, fmt: Format, axis: str) -> TensorSpec:
        return tensor(name, fmt, {axis: self.values[axis]})

    def _check_sparsity(self) -> None:
        side, is_b = self.sparse, self.sparse == "b"
        if self.k % 4:
            raise InputError(f"sparse={side} keeps two of each four terms, so k={self.k} must be a multiple of 4")
        if self._matrices[side].broadcasts(1 if is_b else 2):
            raise InputError(f"{side.upper()} is sparse along K, so it cannot be broadcast along K")
        if self.arithmetic.dtypes[is_b].kind == "f4":
            raise InputError("matrix units prune FP4 in pairs, 4:8, and sparse= is 2:4; give a wider type")

    def _check_memory(self) -> None:
        for side, scaling, k_axis in zip("ab", self.scalings, (2, 1), strict=True):
            if scaling.packed and (self.is_column_major(side) != (side == "b") or self.views(side)):
                raise InputError("pack=1 packs along a contiguous K; give layout=nt, and no view of A or B")
            if scaling.block and self._matrices[side].broadcasts(k_axis):
                raise InputError(f"{side.upper()} has scales along K, so it cannot be broadcast along K")
        if self.dbias != "none" and not (self.m and self.n):
            raise InputError("dbias needs an output that is not empty; make m and n 1 or more")
        if any("broadcast" in view for view in self.view_d):
            raise InputError("the output cannot be broadcast; leave broadcast out of view_d, and keep stride_d above 0")
        for name in reversed(self._in_memory):
            spec, letter = self._matrices[name], _LETTERS[name]
            if not spec.size and math.prod(filter(None, spec.shape)) > MOST_ELEMENTS:
                raise InputError(f"{name} is empty, but its other sizes multiply to over 2^48; make them smaller")
            if spec.overlaps:
                steps = self.steps(name)
                raise Overlap(
                    f"with ld{letter}={steps.line} and stride_{letter}={steps.batch}, the batches of {letter.upper()} "
                    f"overlap in memory; leave stride_{letter} out, or raise it"
                )
