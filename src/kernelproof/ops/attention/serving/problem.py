"""An attention problem with one of the keys of serving. Operands have the shapes and names of FlashAttention's."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.numerics.formats import F32, I32
from kernelproof.ops.attention.problem import SERVING_KEYS, Attention, parse_layout
from kernelproof.ops.base import GRAD, Lazy, Problem
from kernelproof.ops.key_values import accepts, spell
from kernelproof.ops.layers import keys_advice
from kernelproof.ops.placement import Form
from kernelproof.ops.schema import Derived, Key, Schema, key

INDEX_OPERANDS = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table")
SCALE_OPERANDS = ("k_scale", "v_scale")
_REFUSED = {  # Keys of plain attention that must stay at their defaults.
    "backward": "is checked only in the forward direction",
    "mask": "takes no mask, since lengths, causal and window say which keys a query sees",
    "mask_axes": "takes no mask",
    "broadcast": "stores each head of K and V once",
    "values": "has no calls at the ends of the range",
}
KINDS_OF_SEQUENCE = 7  # A batch of this size has every kind of length.
_DECODING_PERIOD = 6  # In such a batch, one sequence in so many is decoding.
_MOST_KINDS = 64  # Of lengths. Further sequences repeat them.
_MOST_TOKENS = 2**31 - 1
_GOLDEN, _PLASTIC = 0.6180339887, 0.7548776662  # Their multiples spread evenly, and unlike each other.
_TILE = 64
_make_problem = Lazy("kernelproof.ops:make_problem")


@functools.cache
def _orders(**axes: str) -> dict[str, list[str]]:
    """Put these axes in the order of each layout's letters."""
    layouts = map("".join, itertools.permutations("bhld"))
    return {layout: [axes[letter] for letter in layout if letter in axes] for layout in layouts}


_KV_LAYOUT = Derived(
    lambda values: "blhd" if values["page"] else values["layout"], "`blhd` with `page`, else as `layout`"
)


class Serving(Attention, others=("sinks", "lse", *INDEX_OPERANDS, *SCALE_OPERANDS)):
    """Serving attention is the forward attention that an inference server runs.

    Any of `window`, `softcap`, `sinks`, `lse`, `varlen`, `page` and `kv_dtype` selects it.
    Where lengths vary, `len` and `kv_len` are the longest. docs/reference/serving.md explains the operands.
    """

    kernel_names_every_output = True

    layout: str = key(
        parse_layout,
        "The order of the axes of `q` in memory. With `varlen=1`, `l` is the token.",
        Derived(lambda values: "blhd" if values["varlen"] else "bhld", "`blhd` with `varlen=1`, else `bhld`"),
    )
    layout_k: str = key(
        parse_layout,
        "The order of the axes of `k`. With pages, `b` is the page and `l` the slot.",
        _KV_LAYOUT,
        operand="k",
    )
    layout_v: str = key(
        parse_layout, "The order of the axes of `v`, with the letters of `layout_k`.", _KV_LAYOUT, operand="v"
    )

    def check_keys(self) -> None:
        if not self.features:
            raise InputError(f"give one of {', '.join(SERVING_KEYS)}")
        if not (self.batch and self.len and self.kv_len):
            raise InputError(
                f"with {self.features[0]}, give batch, len and kv_len from 1; varlen=1 adds empty sequences by itself"
            )
        super().check_keys()
        if self.softcap < 0:
            raise InputError("softcap is the size that no logit exceeds; give a number above 0")
        if self.batch * max(self.len, self.kv_len + self.page) > _MOST_TOKENS or (self.window or 0) > _MOST_TOKENS:
            raise InputError("positions and lengths have 32 bits; give sizes that add up to less than 2^31")

    def _check_masked_rows(self) -> None:
        passes_keys = self.causal == "1" and self.window is not None and self.len > self.kv_len + self.window
        if passes_keys and not self.masked_rows:
            raise InputError("the last queries' windows lie beyond the keys; declare masked_rows=1, or give causal=end")
        if self.masked_rows and not (passes_keys or self.lengths_vary):
            raise InputError("masked_rows=1 says that some queries see no key, and here all do; leave it out")

    def from_fields(self, fields: Mapping[str, str]) -> Problem:
        """Make the problem that these fields state, which is a plain attention if they have no key of serving."""
        problem: Problem = _make_problem(self.name, fields)
        return problem

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        return super().is_asked_for(wanted) and all(name in wanted for name in self.features)

    @property
    def features(self) -> list[str]:
        """The keys of serving that it has."""
        return [name for name in SERVING_KEYS if self.values[name] != self.op.schema.keys[name].default]

    @property
    def lengths_vary(self) -> bool:
        return self.varlen or bool(self.page)

    @property
    def has_packed_keys(self) -> bool:
        return self.varlen and not self.page

    @property
    def keys_seen(self) -> int:
        """The most keys that one query sees."""
        if self.window is None:
            return super().keys_seen
        return min(super().keys_seen, self.window + (self.len if self.causal == "0" else 1))

    @functools.cached_property
    def lengths(self) -> list[tuple[int, int]]:
        """The numbers of queries and of keys that sequences have. A batch takes them in turn, and is shuffled."""
        kinds = min(self.batch, _MOST_KINDS) if self.lengths_vary else 1
        return [(self.len, self.kv_len), *map(self._shorter_lengths, range(1, kinds))]

    @functools.cached_property
    def pages(self) -> int:
        """The size of the cache. Some of its pages are always unused."""
        used = self._total([-(-keys // self.page) for _, keys in self.lengths])
        return used + used // 16 + 2

    @property
    def pages_of_longest(self) -> int:
        return -(-self.kv_len // self.page)

    @property
    def batch_keys(self) -> tuple[str, ...]:
        return () if self.lengths_vary else super().batch_keys

    def input_names(self) -> Sequence[str]:
        present = {
            "cu_seqlens_q": self.varlen,
            "cu_seqlens_k": self.has_packed_keys,
            "seqused_k": self.page,
            "block_table": self.page,
            "sinks": self.sinks,
            **dict.fromkeys(SCALE_OPERANDS, self.kv_dtype is not None),
        }
        return [*self.positional, *(name for name, is_present in present.items() if is_present)]

    def output_names(self) -> Sequence[str]:
        return ["out", "lse"] if self.lse else ["out"]

    @property
    def scalars(self) -> dict[str, object]:
        own = {name: self.values[name] for name in self.features if name in ("window", "softcap")}
        return super().scalars | own | self._longest

    @property
    def usual_scalars(self) -> Mapping[str, object]:
        return {**super().usual_scalars, **self._longest}

    def may_be_zero(self, output: str) -> bool:
        return output == "lse" and self.keys_seen == 1 and not self.scale

    def form(self, operand: str) -> Form:
        if operand in ("q", "out"):
            features = self.dim if operand == "q" else self.v_dim
            return self._by_token(0, self.heads, features, operand) if self.varlen else super().form(operand)
        if operand in ("k", "v"):
            return self._key_form(operand)._replace(format=self.kv_dtype or self.dtype)
        if operand == "lse":
            dense = {"batch": self.batch, "head": self.heads, "position": self.len}
            sizes = {"head": self.heads, "token": self._tokens[0]} if self.varlen else dense
            return Form(default_accumulator(self.dtype), sizes)
        if operand == "sinks":
            return Form(F32, {"head": self.heads})
        if operand in SCALE_OPERANDS:
            return Form(F32, {"tensor": 1})
        if operand == "block_table":
            return Form(I32, {"batch": self.batch, "entry": self.pages_of_longest})
        return Form(I32, {"batch": self.batch} if operand == "seqused_k" else {"start": self.batch + 1})

    @property
    def _longest(self) -> dict[str, object]:
        return {"max_seqlen_q": self.len, "max_seqlen_k": self.kv_len} if self.lengths_vary else {}

    def _key_form(self, operand: str) -> Form:
        features = self.dim if operand == "k" else self.v_dim
        if self.page:
            sizes = {"page": self.pages, "slot": self.page, "head": self.kv_heads, "feature": features}
            return Form(self.dtype, sizes, f"layout_{operand}", _orders(b="page", l="slot", h="head", d="feature"))
        return self._by_token(1, self.kv_heads, features, operand) if self.varlen else super().form(operand)

    def _by_token(self, side: int, heads: int, features: int, operand: str) -> Form:
        sizes = {"token": self._tokens[side], "head": heads, "feature": features}
        layout_key = "layout" if operand == "q" else f"layout_{operand}"
        return Form(self.dtype, sizes, layout_key, _orders(l="token", h="head", d="feature"))

    @functools.cached_property
    def _tokens(self) -> list[int]:
        """The numbers of all sequences' queries, and of their keys."""
        return [self._total(side) for side in zip(*self.lengths, strict=True)]

    def _total(self, of_each_kind: Sequence[int]) -> int:
        rounds, rest = divmod(self.batch, len(of_each_kind))
        return rounds * sum(of_each_kind) + sum(of_each_kind[:rest])

    def _shorter_lengths(self, kind: int) -> tuple[int, int]:
        """The third sequence is empty, and the next have one key, whole pages or tiles, one key more, and no query."""
        unit = self.page or _TILE
        keys = 1 + int(kind * _GOLDEN % 1 * self.kv_len)
        whole = -(-keys // unit) * unit
        keys = min({2: 0, 3: 1, 4: whole, 5: whole + 1}.get(kind, keys), self.kv_len)
        queries = self.len
        if self.varlen:
            if self.len == self.kv_len and not self.masked_rows:  # Each sequence attends to itself.
                return keys, keys
            queries = 1 if kind == 3 or self._is_decoding(kind) else 1 + int(kind * _PLASTIC % 1 * self.len)
            if kind == 6 or (kind == 2 and not self.masked_rows):
                return 0, keys
        if self.masked_rows:
            return queries, keys
        fewest = {"0": 1, "1": 1 if self.window is None else queries - self.window, "end": queries}[self.causal]
        return queries, max(keys, fewest, 1)

    def _is_decoding(self, kind: int) -> bool:
        """Whether a sequence has one query that sees many keys, for which a kernel may have a branch of its own.

        A smaller batch needs its second sequence for several queries, and with `causal=1` a lone query sees one key.
        """
        return self.batch >= KINDS_OF_SEQUENCE and self.causal != "1" and kind % _DECODING_PERIOD == 1


def _refusing(plain: Key) -> Key:
    @accepts(f"only `{spell(plain.default)}`")
    def parse(text: str) -> Any:
        if (value := plain.parse(text)) != plain.default:
            raise InputError(f"an attention with any of {', '.join(SERVING_KEYS)} {_REFUSED[plain.name]}; leave it out")
        return value

    return dataclasses.replace(plain, parse=parse, description=f"Serving attention {_REFUSED[plain.name]}.")


def _schema() -> Schema:
    inherited = Schema.of(Serving, "").keys.values()
    absent = (GRAD, "mask", "dq", "dk", "dv")
    kept = [each for each in inherited if each.operand not in absent and each.name != "layout_grad"]
    return Schema([_refusing(each) if each.name in _REFUSED else each for each in kept], keys_advice("attention"))


SCHEMA = _schema()
FIXED_KEYS = tuple(_REFUSED)
