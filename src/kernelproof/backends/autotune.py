"""Every config of the `@triton.autotune` kernels that a function launches."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from kernelproof.backends.base import Kernel
from kernelproof.errors import Unsupported


class Autotuned:
    """Nothing is timed: each launch takes its first config, unless a variant says otherwise."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._configs: dict[Any, list[Any]] = {}  # By tuner: those that it would try on this problem.

    def __call__(self, *arguments: Any, **keywords: Any) -> object:
        return self._run({}, *arguments, **keywords)

    def variants(self, most: int | None) -> tuple[str, Mapping[str, Kernel]]:
        def name(tuner: Any, config: Any) -> str:
            settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
            settings |= {key: value for key in ("num_ctas", "maxnreg") if (value := getattr(config, key, 1) or 1) != 1}
            return f"{tuner.base_fn.__name__}({','.join(f'{key}={value}' for key, value in settings.items())})"

        others = {
            name(tuner, config): functools.partial(self._run, {tuner: config})
            for tuner, configs in self._configs.items()
            for config in configs[1:]
        }
        return " + ".join(name(tuner, configs[0]) for tuner, configs in self._configs.items()), others

    def _run(self, chosen: Mapping[Any, Any], /, *arguments: Any, **keywords: Any) -> object:
        with self._choosing(chosen):
            return self._kernel(*arguments, **keywords)

    @contextlib.contextmanager
    def _choosing(self, chosen: Mapping[Any, Any]) -> Iterator[None]:
        original = Autotuner.run

        def run(tuner: Any, *arguments: Any, **keywords: Any) -> object:
            if len(everything := tuner.configs) > 1:  # A user's pruning keeps out configs that cannot do these sizes.
                tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
                configs, known = list(tuner.prune_configs(keywords)), self._configs.setdefault(tuner, [])
                known += [config for config in configs if config not in known]
                tuner.configs = [chosen[tuner] if tuner in chosen and chosen[tuner] in configs else configs[0]]
            try:
                return original(tuner, *arguments, **keywords)
            except OutOfResources as error:
                raise Unsupported(str(error)) from error
            finally:
                tuner.configs = everything

        Autotuner.run = run
        try:
            yield
        finally:
            Autotuner.run = original
