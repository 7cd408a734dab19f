"""The places where a number is known to be safe. Any other number goes.

Each form is as narrow as the programs that print it allow: `2 failed` stays in a summary, but not in
`a request for 450000000000 failed`. Of a digit a pattern sees only that it is one.
"""

from kernelproof.scrub.names import GTEST_NAME, GTEST_TAG, PROBLEM_KEYS, PYTEST_VERDICT, PYTHON_FILE, START
from kernelproof.scrub.rules import Rules

UNIT = r"(?i:(?:[nmu]|\xc2\xb5)?s|secs?|(?:milli|micro|nano)?seconds?|bytes|cus|[kmgtp](?:flops?|f|i?b|hz))(?![\w=:-])"
# These tell that a number is a measurement too, but say nothing of its size, and so may stay.
_OTHER_UNIT = (
    r"(?:%|\xc2\xb0|(?:[mk]?W|mV|(?i:watts?|kelvin|celsius|percent|cycles|minutes?|hours?|[tg]?ops|flops))(?![\w=:-])"
    r"|[A-Za-z]{1,20}+(?:/| per )(?:s|sec|second|min|iter)\b)"
)
_ALONE = r"(?<![\w.])(?<!\d[,:])"  # Before a number that is no part of another,
_END = (
    rf"(?![\w%]|[.,:]\d| {UNIT}| {_OTHER_UNIT})"  # and after it. With a unit it is a measurement, wherever it stands.
)
_WHOLE = r"(?:\d{1,3}(?>(?:,\d{3})+)|\d++)"
_COUNT = r"(?:\d{1,3},\d{3}|\d{1,6})"
_SHARE = r"\([\d.]{1,6}%\)"
_VALUE = r"(?:-?(?:\d[\d.]*+(?:e[-+]?\d++)?|Inf)|NaN)"


def _one_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_SOURCES = """c cc cpp cxx cu cuh h hh hpp hxx hip cl inc inl ipp tcc s f py pyx pyi rs go js mlir ll ptx sh cmake mk
    yaml yml toml ini"""
_BUILD_FILE = r"Makefile|Dockerfile|CMakeLists\.txt"
_FILE = rf"(?<![\w.+-])(?:[\w+-]++(?:\.[\w+-]++){{0,4}}?\.(?i:{_one_of(_SOURCES)})|{_BUILD_FILE})(?![\w-])"
_PLACES = (
    (r":(?<=\w:)0 \((?<=\w\()0", rf"{_FILE}(?::\d{{1,6}}(?::\d{{1,4}})?{_END}|\(\d{{1,6}}\)(?=:))"),
    ("line", rf"""(?:{_FILE}["']?[,:]?(?: at)?|File "[^"]++",|\bbash:(?: -c:)?) line \d{{1,6}}{_END}"""),
    (r":0++$", rf"{START}(?<=  )(?:from|rule)    (?P<it>[\w./+-]++:\d++)$"),
)

_EXIT_CODES = (
    (
        "exit exited exitcode returncode return fail",
        r"(?i)\b(?:exit(?:ed with)?(?: |_)?(?:code|status)|return(?: |_)?code|FAIL code)"
        rf"(?:\"?[:=] ?| )-?\d{{1,3}}{_END}",
    ),
    ("exit", rf"(?:: |\brun |; )exit -?\d{{1,3}}(?= \(|$)|{START}(?:\+ )?exit \d{{1,3}}$"),  # tox, and a script.
    ("exit", r"\breturned \d{1,3} exit status"),
    ("zero", rf"\bnon-zero (?:code:|status) \d{{1,3}}{_END}"),  # Docker, and GNU time.
    ("code", r"(?<=FAILED: )\[code=\d{1,3}\]"),  # Ninja.
    ("signal", r"\(signal: \d\d?(?=, SIG)"),  # cargo.
    (r"\[e0 C LNK HTTP", rf"\berror(?:\[E\d{{4}}\]| (?:C|LNK)\d{{4}})(?=:)|\bHTTP (?:[Ee]rror )?\d{{3}}{_END}"),
    ("signal errno", rf"\b(?:(?:by|with|[Rr]eceived|[Cc]aught) signal \d\d?|Errno \d{{1,3}}){_END}"),
    (r"]\x20error HIP CUDA", rf"(?:\] Error|\b(?:HIP|CUDA) error(?: code)?:?) \d{{1,3}}{_END}"),
)

_OUTCOMES = "passed failed skipped xfailed xpassed deselected selected crashed timeout flaky unsupported oom rerun"
_OUTCOME = rf"(?:{_one_of(_OUTCOMES)}|not-run|warnings?|errors?(?: outside tests)?|subtests [a-z]++)"
_SUMMARY = rf"{_COUNT} {_OUTCOME}(?>(?:(?:,| /) {_COUNT} {_OUTCOME})*)"
PROGRESS = r"\[ *+(?:\d{1,3}%|\d{1,6}/\d{1,6})\]"
_BUILD_STEPS = "Building Built Linking Generating Compiling Running Scanning Consolidate Performing Install Creating"
_COUNTS = (
    (
        rf"0\x20(?:subtests\x20)?(?:{_one_of(_OUTCOMES)}|not-run|warnings?|errors?)\b",
        rf"(?:{START}(?:[=!]++ )?|: failure: |Interrupted: |items? / )"
        rf"(?P<it>{_SUMMARY})(?=$|;| in | =| generated| during)",
    ),
    (
        "test tests",
        rf"{_ALONE}(?:{_COUNT} of (?:its )?)?{_COUNT} (?:failed |FAILED |DISABLED |SKIPPED )?"
        r"(?:tests?|TESTS?)(?![\w/]| per\b| an?\b| each\b| every\b| in an?\b)(?: failed out of \d++$)?",
    ),
    ("result", r"\btest result: \w++\. \d++ passed; \d++ failed; \d++ ignored; \d++ measured; \d++ filtered"),  # cargo.
    ("step", r"^Step \d{1,3}/\d{1,3}(?= : [A-Z])"),  # Docker.
    ("test tests", r"\[-{10}\] \d++ tests? from [A-Za-z_][\w/]*+"),
    ("passed", r"\d{1,3}% tests passed(?=,)"),
    ("items item", rf"\bcollected {_COUNT} items?\b|\[{_COUNT} items?\]"),
    ("failures errors", r"(?<=FAILED )\((?>(?:(?:failures|errors|skipped)=\d++(?:, )?)+)\)"),
    ("testsuite testsuites", r'(?<= )(?:tests|failures|errors|skipped|disabled)="\d++"'),
    ("shard", rf"\bshard \d{{1,4}} of \d{{1,4}}{_END}"),
    (r"]$", rf"{START}(?:{PYTHON_FILE} )?[.FEsxXR]++ ++(?P<it>{PROGRESS})$"),
    (r"]$", rf"\b(?:{PYTEST_VERDICT})(?: \(.{{0,200}}\))? ++(?P<it>{PROGRESS})$"),
    ("gw", rf"\[gw\d++\] (?P<it>{PROGRESS})"),
    (_BUILD_STEPS.lower(), rf"{START}(?P<it>{PROGRESS}) {_one_of(_BUILD_STEPS)}"),
    ("test", r"(?<![\w.])\d{1,6}/\d{1,6}(?= Test ++#)"),
    ("make gmake commands", r"\b(?:g?make|commands(?:_pre|_post)?)\[\d\d?\]"),
    # The number of a test under `ctest -V`, and of a solution before a bench's header.
    (r"0:\x20(?:\x20*+$|\[|[a-z]++,)", r"^\d{1,4}:(?= ++$| \[[ =-][ =R-]| \[\d++\]:| [a-z]++,[a-z])"),
    ("]:", r"\[\d{1,4}\]:(?=transA,|function,)"),
)

_SOFTWARE = """rocm hip hipcc hipblas hipblaslt hipsparselt rocblas miopen tensile tensilelite rccl cuda nvcc cublas
    cublaslt cusparselt cudnn nccl triton torch pytorch numpy python pytest pluggy tox pip gcc gnu clang llvm lld
    cmake ninja googletest gtest kernelproof ubuntu debian"""
_SUFFIX = r"(?:\.?(?:a|b|rc|dev|post)\d*+|git)?(?:\+(?:rocm|cu|git|cpu)[\da-f.]*+)?"
_VERSION = rf"v?\d{{1,2}}\.\d{{1,2}}(?:\.\d++){{0,2}}{_SUFFIX}{_END}"
_VERSIONS = (
    ("version", rf"(?i:version)(?:__)?[\"']?(?: ?[:=] ?| )[\"']?(?P<it>{_VERSION})"),
    ("version", rf"(?i:\b{_one_of(_SOFTWARE)} version):? \d{{1,8}}{_END}"),
    (_SOFTWARE, rf"(?i:(?<![a-z]){_one_of(_SOFTWARE)})(?:[ -]?v?)\d{{1,2}}\.\d{{1,2}}\.\d++{_SUFFIX}{_END}"),
    ("python rocm cuda", rf"(?i)\b(?:python|rocm-?|cuda-)\d\d?\.\d\d?{_END}"),
    (
        r"-0++\.0++\. =0++\.0++\.",
        rf"(?<=[a-z])(?:-|[=~<>]=)\d{{1,4}}\.\d{{1,3}}\.\d{{1,2}}{_SUFFIX}{_END}",
    ),  # A package.
    (r"\.so\.0", rf"\.so(?:\.\d{{1,2}}){{1,3}}{_END}"),
    ("git commit", r"(?:\bgit version:|\b[Cc]ommit:?) (?=\d*+[a-f])[\da-f]{7,40}\b"),
)

# Every id names its type, so any operation is known by that. People also write these without one.
_OPERATION = r"(?:matmul|attention|conv|[a-z]++_norm|[a-z_]++(?=:[\w=,.+-]{0,300}?\bdtype=))"
# The keys whose digits stay. They are listed, since any other key may hold a measurement, as in `k=8,tflops=9.5`.
_WHOLE_KEYS = r"""m n k c batch heads kv_heads len kv_len dim v_dim rows cols size filter groups stride dilation padding
    output_padding pad offset step ld[a-z] stride_[a-z]++ (?:offset|pad)_[a-z_]++ swizzle scale_[a-d] pack
    alpha_vector backward amax saturate tf\d\d fast_acc causal masked_rows broadcast transposed bias weight training
    running window sinks lse varlen page zeros_b"""
_REAL_KEYS = "alpha beta scale clamp eps momentum softcap"
_TYPE_KEYS = "dtype out acc aux bias scale [a-z]++_dtype dtype_[a-z] scale_[a-z] partials logits params"
_PAIR = (
    rf"(?:{_one_of(_WHOLE_KEYS)}=\d[\dx+]*+|{_one_of(_REAL_KEYS)}=-?\d[-+\d.ex]*+"
    rf"|{_one_of(_TYPE_KEYS)}=[a-z]\w*+|[a-z_]++=[A-Za-z_+]++)(?!\w|\.\d)"
)
_SIZE_NAMES = """m n k lda ldb ldc ldd batch batch_count batch_size seqlen seq_len head_dim num_heads
    block_m block_n block_k block_size block_size_m block_size_n block_size_k group_m group_size_m
    num_warps num_stages"""
_BENCH_FLAGS = """-[mnkcHWyxpquvljg] --size[mnk] --ld[a-e] --stride_[a-e] --batch_count --alpha --beta --solution_index
    --batchsize --spatial_dim --(?:in|fil|pad|conv_stride|dilation|trans_output_pad)_[dhw] --(?:in|out)_channels
    --group_count --forw --scale[A-D] --activation_arg[12] --workspace"""
_SIZES = (
    (
        "matmul attention conv norm dtype have",
        rf"(?:(?<![\w.]){_OPERATION}:|^  all have ){_PAIR}(?>(?:,{_PAIR})*)(?:#[A-Za-z_][\w/.-]*+)?",
    ),
    (
        r"\.py:\w",
        rf"\.py:[A-Za-z_]\w*+{PROBLEM_KEYS}|(?<=--backend ){PYTHON_FILE}:\w++",
    ),  # A defined problem, and a kernel.
    ("h r", rf"(?i)(?<!\w)(?:h(?:=|: )\d++,? w|r=\d++,? s|s=\d++,? r)(?:=|: )\d++{_END}"),  # An image, or a filter.
    (
        "m n k lda ldb ldc ldd batch seqlen seq head heads block group warps stages",
        rf"(?i)(?<![\w/.-]){_one_of(_SIZE_NAMES)}(?: ?= ?|: )\d++{_END}(?!/)",
    ),
    ("bench miopendriver", rf"(?<= ){_one_of(_BENCH_FLAGS)} -?\d[\d.]*+(?= -|$)"),
    (
        "shape shapes size problem",
        r"(?:(?<![A-Za-z])(?i:shapes?|problem(?: sizes?)?)(?:[:=] ?| )|torch\.Size\()"
        rf"(?:[(\[]\d++(?:(?>(?:, ?\d++)+)|,)[)\]]|\d++(?>(?:x\d++)+){_END})",
    ),
    ("solution", rf"(?i)\bsolution[ _]index(?:[:=] ?| )\d++{_END}"),
    ("index", rf"(?:\b(?:with|wrong:|right:|variant) index=\d++{_END}|\bindex=\d++(?= is the kernel | Cijk_))"),
    ("algo", rf"\balgo=\d++(?>(?:,(?:tile|stages|split|reduction|swizzle|custom|cluster|inner)=\d++)*){_END}"),
    ("seed", rf"(?:--seed |\bseed=|with a seed of |--gtest_random_seed=)\d++{_END}"),
    (
        "getparam",
        rf"{GTEST_TAG}{GTEST_NAME}, where (?:TypeParam = .{{1,200}}? and )?GetParam\(\) = "
        r"""(?P<it>\([^()]*+\)|\{[^{}]*+\}|"[^"]*+"|-?[\w.]++$)""",
    ),
)

_STEP = r"[A-Za-z_][\w.-]*+(?:\[\w++=[\w=,.+-]*+\])?"  # With the values of its matrix.
_OPERAND = r"[A-Za-z_]\w*+"
# The size of an error, which a cause has measured.
_MEASURED = r"(?:(?<=high by )|(?<=low by )|(?<= )(?=[-+.\de]++(?:% too| times)))[-+.\de]++"
_UNMEASURED = rf"(?>(?:(?!{_MEASURED}).)*)"
_OUR_OWN = (
    # The labelled lines of a verdict that hold nothing but places and values of the problem.
    ("cause", rf"{START}(?<=  )(?P<it>cause   (?=\S){_UNMEASURED})"),
    ("cause", rf"{START}(?<=  )cause   \S.*{_MEASURED}(?P<it>.*+)"),  # What follows the last such size.
    ("where", rf"{START}(?<=  )(?P<it>where   (?>(?:[\w ,():-]|\.\.\.)+))$"),
    ("map", rf"{START}(?<=  )(?P<it>map     [.x#]++  \d++ \S++ \d++)(?=$|;)"),
    ("repeats", rf"{START}(?<=  )(?P<it>repeats \d++(?>(?:, \d++)*))(?=$|, \.\.\.)"),
    ("pass", r"\bin the special pass \(logits near -\d++ and \d++"),
    ("allowed", rf"\b\w++\[[\d, ]*+\] = {_VALUE}, allowed: (?:exactly {_VALUE}|{_VALUE} to {_VALUE}|NaN or Inf)"),
    ("sampled", rf"\(the worst of {_WHOLE} sampled\)"),
    (
        r"0\x20values",
        rf"(?:{_ALONE}{_WHOLE} of|\ball) {_WHOLE} values(?: of \w++)? (?:is|are) (?:wrong|right|exact|within)"
        rf"(?: {_SHARE})?",
    ),
    (
        r"0\x20element",
        rf"{_ALONE}{_WHOLE} elements? around \w++, the first "
        rf"(?:{_WHOLE} (?:before|past) its|in its padding, at offset {_WHOLE}|just past)",
    ),
    # Stored run folders also hold `fails only in company: 0 of 3 runs`.
    ("runs", rf"(?:fails(?: only in company)?:?(?: in)?|passes in) {_COUNT} of {_COUNT} runs(?: alone)?(?: {_SHARE})?"),
    ("bisecting", rf"\bbisecting {_COUNT} commits?\b"),
    ("load", rf"\bonly under load, in {_COUNT} of {_COUNT} calls, and in none\b"),
    ("gave", rf"\bcalls on the same data gave {_WHOLE}(?>(?:, {_WHOLE})*) wrong values"),
    (
        "differ",
        rf"{_ALONE}{_WHOLE} of {_WHOLE} values(?: of {_OPERAND})? differ in their bits"
        rf"(?: between (?P<key>{_OPERAND})=\d++ and (?P=key)=\d++{_END})?",
    ),
    ("together", rf"\beach value of {_OPERAND} is within its bound, but together\b"),
    ("distinct", rf"\bover {_WHOLE} distinct values, that is\b"),
    ("unmapped", rf"\b(?:past the end|before the start) of {_OPERAND}, where an unmapped page\b"),
    ("flaky", rf"(?<= tests failed at first ){_SHARE}"),
    (r"0\x20calls\b", rf"\bin each of {_COUNT} calls"),
    ("repeat", rf"\bin repeat \d++ of \d++:|(?:--repeat |, repeat=)\d++{_END}"),
    ("rerunning", r"\bin a fresh process, \d++ times?; --triage 0"),
    (r"0\x20more", rf"\band {_COUNT} more(?=[,;]| such reasons|$)|{START}{_COUNT} more findings"),
    ("symptom", rf"{START}{_COUNT} failures share one symptom"),
    ("declare", rf"{START}{_COUNT} failures? pass(?:es)? with --declare\b"),
    ("variants", rf"\bvariants (?:checked|that refused the problem): {_COUNT}{_END}"),
    ("skipped xfailed passed unsupported oom run", rf"^(?:skipped|xfailed|passed|unsupported|oom|not-run) {_COUNT}: "),
    ("finding findings", r"\b(?:no|\d++) findings? in [\d,]++ files?, with [\d,]++ objects? and [\d,]++ kernels?"),
    (r"0\x20in\x20this\x20file\b", rf"(?:cases |, ){_COUNT} in this file"),
    (
        r"---(?!\S)",
        rf"^--- {_STEP}(?=: (?:success|failure|skipped|cancelled|run|gtest|pytest|cases|audit|build|diff)\b)",
    ),
    ("needs", rf"\bit needs {_STEP}, which did not pass"),
)

_SHAPE = r"\((?:\d++(?>(?:, \d++)*),?)?\)"
_TENSOR = r"(?:b?f\d\d|f8e\dm\d(?:fnuz)?|e8m0|[iu]\d\d?|bool)\[[\d,]*+\]"
_PART = r"(?:\d[\d.]{0,5}%|\d\.\de-\d\d|over \d{3}%|all)"  # It follows from the problem, and measures no kernel.
_OF_BOUND = (
    rf"\d of \d\d values would show a relative error of {_PART} in {_OPERAND}(?>(?:, {_PART} in {_OPERAND})*)"
    rf"|(?:ties leave|any value will do for) {_PART} of {_OPERAND}|{_OPERAND} may come in any order"
)
_DEFINED = (
    ("estimated", rf"(?<=estimated; )(?>(?:(?:{_OF_BOUND})[a-z ]*+(?:; |$))+)"),
    ("repeat", rf"\bin {_OPERAND}, {_WHOLE} indexes repeat another\b"),
    ("allocated", rf"\babout {_WHOLE} elements? (?:past the end|before the start) of a tensor\b"),
    (
        r"0\x20new\x20values",
        rf"\breturned {_COUNT} new values, where the reference has: {_OPERAND}(?>(?:, {_OPERAND})*)",
    ),
    ("reference", rf"\bkernel's [\w.]++ has the shape {_SHAPE}, and the reference's {_SHAPE}"),
    ("reference", r"\bno parameter for the reference's [\w.]++(?=, of the shape)"),
    (r"0\x20has\x20no\b", rf"\bkernel's {_OPERAND} has no gradient"),
    ("also", rf"{START}(?<=  )also    wrong values in (?P<it>{_OPERAND}(?>(?:, {_OPERAND})*))$"),
    (
        "example",
        rf"\b(?:tried in|the values of) {_OPERAND}(?>(?:, {_OPERAND})*)"
        r"(?=: (?:to try other values, )?give a domain|; |, since| were varied)",
    ),
    ("unchecked", rf"\b{_OPERAND}(?>(?:, {_OPERAND})*) went UNCHECKED"),
    (r"\]\)", rf"(?<=\w)\({_TENSOR}(?>(?:, {_TENSOR})*)\)"),  # The arguments of `assert_matches`.
    ("rerun", rf"{START}(?<=  )rerun   kernelproof\.check\(.*?(?P<it>\.at\((?>(?:\w++=(?:\d++|\"\w++\")(?:, )?)*)\))"),
    ("block", rf"(?<=[( ])BLOCK(?>(?:_[A-Z]++)*)=\d++{_END}"),  # An autotune config.
    (r"0\x20calls\b", rf"(?:zeros|a negated result) (?P<it>\({_COUNT} of {_COUNT} calls\))(?=[,;])"),
    ("assertions", rf"{START}{_COUNT} of {_COUNT} assertions would pass\b"),
)

NUMBERS = Rules(*_PLACES, *_EXIT_CODES, *_COUNTS, *_VERSIONS, *_SIZES, *_OUR_OWN, *_DEFINED)

# Words that have digits in them: targets, types, tiles, and the names of common tools and formats.
WORDS = r"""(?x:(?=[A-Za-z])(?<![A-Za-z\d])(?:
        gfx\d\d?(?:-\d)?-generic | gfx\d{2,3}[\da-f]? | (?:sm|compute)_\d{2,3}[af]?
        | (?i: (?:(?:mx|nv)?(?:b?fp?|b?float)|[tx]f|u?int|[iu]|complex) (?P<width>\d\d?) )?
          (?:e\dm\d (?:fn)? (?:uz|u)?)?
        | MT\d++x\d++(?:x\d++)? | MI\d++x\d++(?>(?:x\d++)*)
        | x\d\d_\d\d | (?:amd|arm|aarch|lib)\d\d | c\+\+\d\d | (?:py|cp|python|pip)\d{1,3} | gw\d++ | (?<=-)O\d
        | (?i:utf-?\d\d?) | sha\d{1,3} | md\d | (?:conv|[Cc]onv|[Pp]ool|[Nn]orm)\dd | [Ll]\d
    )(?<=[A-Za-z\d])(?![A-Za-z\d%]|\.\d)
    | "\(\d++(?>(?:,[ ]?\d++)*)\)"  # The sizes in a row of Tensile's.
)"""
TYPE_WIDTHS = frozenset({b"4", b"6", b"8", b"16", b"32", b"64"})
