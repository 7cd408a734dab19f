"""Every config of the `@triton.autotune` kernels that a function launches."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from kernelproof.backends.base import Kernel
from kernelproof.errors import Unsupported

_TUNING = "tuning"
_NOT_RESET = "a second launch changes the result; name what it updates in reset_to_zero or restore_value"


@dataclass(frozen=True)
class Autotuned:
    """Nothing is timed: each launch takes its first config, unless `chosen` says otherwise."""

    kernel: Kernel
    configs: dict[Any, list[Any]] = field(default_factory=dict)  # By tuner: those that it would try on this problem.
    chosen: Mapping[Any, Any] = field(default_factory=dict)
    suspects: str = ""  # If so, each tuner first makes a trial launch, as it does before it has chosen.

    def __call__(self, *arguments: Any, **keywords: Any) -> object:
        return self.kernel(*arguments, **keywords)

    def variants(self, most: int | None) -> tuple[str, Mapping[str, Kernel]]:
        others = {
            _name(tuner, config): Autotuned(self.kernel, self.configs, {tuner: config})
            for tuner, configs in self.configs.items()
            for config in configs[1:]
        }
        if others:
            others[_TUNING] = Autotuned(self.kernel, self.configs, suspects=_NOT_RESET)
        return " + ".join(_name(tuner, configs[0]) for tuner, configs in self.configs.items()), others

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        original, tried = Autotuner.run, set()

        def run(tuner: Any, *arguments: Any, **keywords: Any) -> object:
            launch, configs = functools.partial(original, tuner, *arguments, **keywords), []
            named = dict(zip(tuner.arg_names, arguments, strict=False))
            if len(everything := tuner.configs) > 1:  # A user's pruning keeps out configs that cannot do these sizes.
                tuner.nargs = named
                configs, known = list(tuner.prune_configs(keywords)), self.configs.setdefault(tuner, [])
                known += [config for config in configs if config not in known]
                is_offered = tuner in self.chosen and self.chosen[tuner] in configs
                tuner.configs = [self.chosen[tuner] if is_offered else configs[0]]
            try:
                if self.suspects and len(configs) > 1 and tuner not in tried:
                    tried.add(tuner)
                    _try_out(tuner, launch, {**named, **keywords, **configs[0].all_kwargs()})
                return launch()
            except OutOfResources as error:
                raise Unsupported(str(error)) from error
            finally:
                tuner.configs = everything

        Autotuner.run = run
        try:
            yield
        finally:
            Autotuner.run = original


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
