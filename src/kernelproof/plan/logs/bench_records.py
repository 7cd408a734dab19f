"""Read what the libraries and their bench programs record of a call: a profile line, or a row below a header."""

import csv
import re
from dataclasses import dataclass

from kernelproof.errors import InputError
from kernelproof.plan.bench_calls import KNOWN, NEEDS_A_VALUE, SYNONYMS, BenchCall
from kernelproof.plan.refusals import JOIN_IT

PROFILE = re.compile(r"-\s*\{(?=(?:[^{}]*,)?\s*[\"']?(rocblas_)?function[\"']?\s*:)", re.IGNORECASE)
HEADER = re.compile(r"\b(rocblas|hipblaslt)-Gflops\b", re.IGNORECASE)
_GEMM_COLUMNS = ("transa", "transb", "m", "n", "k", "a_type", "b_type", "c_type", "d_type", "compute_type")
_ROW_LIKE = re.compile(
    r"^(?:[ntc]|\w*gemm\w*)\s*[,;\t]|[,;\t][ntc][,;\t][ntc]\b|[,;\t]\s*\"?[bfi]+\d+_[rc]\b", re.IGNORECASE
)
_COLUMN_NAMES = {name.replace("_", ""): SYNONYMS.get(name, name) for name in (*KNOWN, *SYNONYMS)}
_NUMBER = re.compile(r"-?[\d.]+(?:e[-+]?\d+)?")


def read_profile(line: str) -> BenchCall | None:
    """Read a line such as `- { function: matmul, M: 4, ... }`."""
    if profile := PROFILE.match(line):
        fields = read_pairs(line.lower())
        if missing := [key for key in "mnk" if key not in fields and fields.get("function") == "matmul"]:
            raise InputError(f"this profile line has no {missing[0].upper()}; give its sizes as M, N and K")
        return BenchCall("rocblas" if profile[1] else "hipblaslt", fields)
    return None


def read_pairs(line: str) -> dict[str, str]:
    """Read a flow mapping. Real logs hold empty pairs, which a YAML parser refuses."""
    inside, closed, rest = line.partition("{")[2].partition("}")
    if not closed:
        raise InputError(f"this profile line has no closing }}; complete it, remove it, or {JOIN_IT}")
    if "{" in inside + rest.partition("#")[0]:
        raise InputError("this line holds more than one mapping; put each call on a line of its own")
    fields = {}
    for pair in inside.split(","):
        key, colon, value = (part.strip(" \t\"'") for part in pair.partition(":"))
        if key and not colon:
            raise InputError(f"{key[:80]!r} is not KEY: VALUE; give each key one value")
        if key:
            fields[key] = value
    return fields


@dataclass(frozen=True, slots=True)
class Table:
    """The header of a bench program's output, which says what the rows below it mean."""

    library: str
    columns: list[str]
    separator: str

    @classmethod
    def of(cls, line: str) -> "Table | None":
        if not (title := HEADER.search(line)):
            return None
        library = title[1].lower()
        separator = max(",;\t", key=line.count)  # A spreadsheet may have saved it.
        columns = [_COLUMN_NAMES.get(re.sub(r"[ _-]", "", cell), cell) for cell in _cells(line, separator)]
        if len(columns) < 2:
            raise InputError(
                "this header is not separated by commas, semicolons or tabs; give it as the bench program printed it"
            )
        if repeated := [name for name in KNOWN.intersection(columns) if columns.count(name) > 1]:
            raise InputError(f"this header has {min(repeated)} twice; remove one of the columns")
        table = cls(library, columns, separator)
        if library == "hipblaslt" or "transb" in columns:
            table._require_gemm_columns()
        return table

    def read_row(self, line: str) -> BenchCall | None:
        """Read a row as a call. A line that is no row, such as the description of a device, gives None."""
        cells = _cells(line, self.separator)
        if len(cells) != len(self.columns):
            numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
            if _ROW_LIKE.search(line) or numbers > max(len(self.columns) // 2, 2):
                raise InputError(
                    f"this row has {len(cells)} values and its header {len(self.columns)}; complete it, put a value "
                    f"that has a comma in quotes, or {JOIN_IT}"
                )
            return None
        # The other columns hold measurements and notes.
        fields = {name: cell for name, cell in zip(self.columns, cells, strict=True) if name in KNOWN}
        if empty := [name for name, cell in fields.items() if not cell and name in NEEDS_A_VALUE]:
            raise InputError(f"this row has no value for {empty[0]}; fill it in, or remove the row")
        if self.library == "rocblas":
            fields.setdefault("function", self._rocblas_function())
            if "gemm" in fields["function"]:
                self._require_gemm_columns()
        return BenchCall(self.library, fields)

    def _require_gemm_columns(self) -> None:
        """A default in place of a missing column would quietly check another problem."""
        if missing := [name for name in _GEMM_COLUMNS if name not in self.columns]:
            way_out = "run the bench program with --log_datatype"
            if not missing[0].endswith("_type"):
                way_out = f"give it as the bench program printed it, and {JOIN_IT}"
            raise InputError(f"this header has no {', '.join(missing)}; {way_out}")

    def _rocblas_function(self) -> str:
        """Infer the function from the columns, for a table that was logged without --log_function_name."""
        if "transb" not in self.columns or "uplo" in self.columns:
            return "blas"
        has_pointers = "batch_count" in self.columns and "stride_a" not in self.columns
        name = "gemm_batched" if has_pointers else "gemm_strided_batched"
        return f"{name}_ex" if "ldd" in self.columns else name


def _cells(line: str, separator: str) -> list[str]:
    try:
        rows = csv.reader([line.lower().rstrip(separator)], delimiter=separator, skipinitialspace=True)
        return [cell.strip() for cell in next(rows)]
    except csv.Error:  # Not a row.
        return []
