"""The types, transposes and epilogue that a Tensile solution is for, and whether that serves one of our problems."""

from collections.abc import Mapping

import msgspec

_TYPES = {
    **{"Double": "f64", "Float": "f32", "XFloat32": "tf32", "Half": "f16", "BFloat16": "bf16"},
    **{"Float8": "f8e4m3", "BFloat8": "f8e5m2", "Float8_fnuz": "f8e4m3fnuz", "BFloat8_fnuz": "f8e5m2fnuz"},
    **{"Float6": "f6e2m3", "BFloat6": "f6e3m2", "Float4": "f4e2m1", "Int8": "i8", "Int32": "i32"},
    **{"ComplexFloat": "c32", "ComplexDouble": "c64"},
}
_SCALES = {"Scalar": "tensor", "Vector": "row"}
_SUMMED = {"a": 0, "b": 1, "d": 3}  # Tensile's numbers for what a bias gradient sums.


class ProblemType(msgspec.Struct, frozen=True, rename="camel"):
    operation_identifier: str = ""
    a_type: str = ""
    b_type: str = ""
    d_type: str = ""
    f32_xdl_math_op: str = ""
    high_precision_accumulate: bool = False
    use_bias: int | bool = 0
    bias_data_type_white_list: tuple[str, ...] = ()
    bias_src_white_list: tuple[int, ...] = ()
    activation_type: str = "None"
    use_e: bool = False
    use_gradient: bool = False
    scale_ab: str | bool = msgspec.field(name="useScaleAB", default="")
    scale_cd: bool = msgspec.field(name="useScaleCD", default=False)
    use_scale_alpha_vec: int | bool = 0
    output_amax_d: bool = False
    mx_block_a: int = 0
    grouped_gemm: bool = False
    sparse: int | bool = 0
    swizzle_tensor_a: bool = False
    swizzle_tensor_b: bool = False

    @property
    def transposes(self) -> str:
        operands = self.operation_identifier.split("_")[2:4]
        return "".join("C" if each.endswith("C") else "T" if each in ("Alik", "Bjlk") else "N" for each in operands)

    @property
    def scale(self) -> str:
        return (
            "mx" if self.mx_block_a else "tensor" if self.scale_ab is True else _SCALES.get(self.scale_ab or "", "none")
        )

    def types(self, *, fnuz: bool) -> tuple[str, ...]:
        """Name the types of A, B and D. Before OCP's FP8 came, the plain names stood for a chip's own flavour."""
        names = [_TYPES.get(each, each) for each in (self.a_type, self.b_type, self.d_type)]
        return tuple(f"{name}fnuz" if fnuz and name in ("f8e4m3", "f8e5m2") else name for name in names)

    def spelled(self, *, fnuz: bool) -> str:
        biases = "|".join(_TYPES.get(each, each) for each in self.bias_data_type_white_list)
        features = {
            "tf32": self.f32_xdl_math_op == "XFloat32",
            "acc=f16": self.a_type == "Half" and not self.high_precision_accumulate,
            f"bias={biases}".rstrip("="): self.use_bias,
            f"act={self.activation_type.lower().removeprefix('hipblaslt_')}": self.activation_type != "None",
            "aux": self.use_e,
            "gradient": self.use_gradient,
            f"scale={self.scale}": self.scale != "none",
            "scale_d": self.scale_cd,
            "alpha_vector": self.use_scale_alpha_vec,
            "amax": self.output_amax_d,
            "grouped": self.grouped_gemm,
            "sparse": self.sparse,
            "swizzled": self.swizzle_tensor_a or self.swizzle_tensor_b,
        }
        return " ".join(["{}×{}→{}".format(*self.types(fnuz=fnuz)), self.transposes, *filter(features.get, features)])

    def serves(self, keys: Mapping[str, str], *, fnuz: bool) -> bool:
        """`keys` are all those of a matmul. A kernel can leave out a bias, an activation or a scale that it has."""
        a, b, out = keys["layout"][0], keys["layout"][1], keys["layout"][2:][-1:] or "n"
        operands = [(keys["dtype"], a), (keys["dtype_b"], b)]
        # Its output is column-major, so a row-major one is the transpose of B' times A'.
        (first, second), transposes = zip(*(operands if out == "t" else operands[::-1]), strict=True)
        scales = {keys["scale"], keys["scale_b"]} - {"none"}
        biases = [_TYPES.get(each) for each in self.bias_data_type_white_list]
        return all(
            (
                self.types(fnuz=fnuz) == (first, second, keys["out"]),
                self.transposes == "".join("NT"[order != out] for order in transposes),
                not (self.sparse or self.swizzle_tensor_a or self.swizzle_tensor_b or self.grouped_gemm),
                (self.f32_xdl_math_op == "XFloat32") == (keys["tf32"] == "1"),
                self.a_type != "Half" or self.high_precision_accumulate or keys["acc"] == "f16",
                keys["bias"] == "none" or (self.use_bias and keys["bias"] in (biases or [keys["bias"]])),
                keys["dbias"] == "none" or _SUMMED[keys["dbias"]] in self.bias_src_white_list,
                keys["act"] == "none"
                or self.activation_type.lower() in ("all", "hipblaslt_all", keys["act"].removesuffix("_tanh")),
                self.use_e == (keys["aux"] != "none"),
                self.use_gradient == (keys["backward"] == "1" or keys["dbias"] != "none"),
                scales <= {self.scale} and (bool(scales) or self.scale != "mx"),
                self.scale_cd or "1" not in (keys["scale_c"], keys["scale_d"]),
                self.use_scale_alpha_vec or keys["alpha_vector"] == "0",
                self.output_amax_d or keys["amax"] == "0",
            )
        )
