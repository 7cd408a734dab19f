"""Every config of the `@triton.autotune` kernels that a function launches."""

import collections
import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from kernelproof.backends.base import TUNING
from kernelproof.errors import Unsupported
from kernelproof.ops.variant import Variant

_NOT_RESET = "a second launch changes the result; name what it updates in reset_to_zero or restore_value"


@dataclass
class _Seen:
    """What has happened in one call of the user's function, which may launch a tuned kernel many times."""

    tuned: set[object] = field(default_factory=set)  # The keys that have had their trial launch.
    ran_chosen: bool = False
    why_dropped: str = ""  # Why the tuner would drop the chosen config for one of the launches.


class Configs:
    """The configs that a kernel's tuners offer. They become known as the kernel is called."""

    def __init__(self, plain: Variant) -> None:
        self._plain = plain
        self._by_tuner: dict[Any, list[Any]] = {}  # Those that it would try on this problem.

    def variant(self) -> Variant:
        """The kernel with each tuner at its first config."""
        return replace(self._with(_Choice(self._by_tuner)), discover=self._discover)

    def _with(self, choice: "_Choice") -> Variant:
        return self._plain.within(lambda variant: choice.applied())

    def _discover(self, most: int | None) -> tuple[str, list[Variant]]:
        firsts, others, seen = [], [], collections.Counter[str]()
        for tuner, configs in self._by_tuner.items():
            for config in configs:
                seen[name := _name(tuner, config)] += 1
                if seen[name] > 1:  # Two tuners may wrap one function.
                    name += f"#{seen[name]}"
                if config is configs[0]:
                    firsts.append(name)
                else:
                    others.append(replace(self._with(_Choice(self._by_tuner, {tuner: config})), name=name))
        if others:
            tuning = _Choice(self._by_tuner, is_tuning=True)
            others.append(replace(self._with(tuning), name=TUNING, sole_failure_cause=_NOT_RESET))
        return " + ".join(firsts), others


@dataclass(frozen=True)
class _Choice:
    """Nothing is timed: each launch takes the `chosen` config, or else the first that Triton's tuner would keep."""

    configs: dict[Any, list[Any]]  # By tuner. Launches add to it.
    chosen: Mapping[Any, Any] = field(default_factory=dict)
    is_tuning: bool = False  # Each tuner first makes a trial launch, as it does for a key that is new to it.

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        original, seen = Autotuner.run, _Seen()

        def run(tuner: Any, *arguments: Any, **keywords: Any) -> object:
            launch = functools.partial(original, tuner, *arguments, **keywords)
            tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
            everything = tuner.configs
            try:
                if len(everything) == 1:
                    return launch()
                # A user's pruning keeps out configs that cannot do these sizes.
                return self._launch(tuner, launch, list(tuner.prune_configs(keywords)), tuner.nargs | keywords, seen)
            except OutOfResources as error:
                raise Unsupported(str(error)) from error
            finally:
                tuner.configs = everything

        Autotuner.run = run
        try:
            yield
        finally:
            Autotuner.run = original
        if seen.why_dropped and not seen.ran_chosen:
            raise Unsupported(seen.why_dropped)

    def _launch(
        self, tuner: Any, launch: Callable[[], object], offered: list[Any], given: dict[str, Any], seen: _Seen
    ) -> object:
        known = self.configs.setdefault(tuner, [])
        known += [config for config in offered if config not in known]
        *earlier, last = [config for config in known if config in offered]
        key = (tuner, *map(given.get, tuner.keys), *(getattr(each, "dtype", None) for each in given.values()))

        def attempt(config: Any) -> object:
            tuner.configs = [config]
            if self.is_tuning and len(offered) > 1 and key not in seen.tuned:
                _try_out(tuner, launch, given | config.all_kwargs())
                seen.tuned.add(key)
            return launch()

        if tuner in self.chosen and self.chosen[tuner] in offered:
            try:
                result = attempt(self.chosen[tuner])
            except Exception as error:
                if not _tuner_drops(error):
                    raise
                seen.why_dropped = f"Triton's tuner drops this config: {type(error).__name__}: {error}"
            else:
                seen.ran_chosen = True
                return result
        for config in earlier:
            try:
                return attempt(config)
            except Exception as error:
                if not _tuner_drops(error):
                    raise
            known.append(known.pop(known.index(config)))
        return attempt(last)


def _tuner_drops(error: Exception) -> bool:
    """Whether Triton's tuner passes over a config that raises this, as `Autotuner._bench` does on a GPU."""
    if isinstance(error, InterpreterError) and isinstance(error.__cause__, AssertionError):
        # The interpreter has no compile time, and runs `tl.static_assert` as a plain assertion.
        return traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "_new_static_assert"
    return isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError)


def _try_out(tuner: Any, launch: Callable[[], object], arguments: Mapping[str, Any]) -> None:
    """The hooks are what `reset_to_zero` and `restore_value` turn into."""
    tuner.pre_hook(arguments)
    launch()
    tuner.post_hook(arguments, exception=None)
    tuner.pre_hook(arguments, reset_only=True)


def _name(tuner: Any, config: Any) -> str:
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    settings |= {key: value for key in ("num_ctas", "maxnreg") if (value := getattr(config, key, 1) or 1) != 1}
    return f"{tuner.base_fn.__name__}({','.join(f'{key}={value}' for key, value in settings.items())})"
