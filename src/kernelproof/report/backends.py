"""What a suite of kernel cases ran on, in words."""

from collections.abc import Mapping

from kernelproof.report.escaping import on_one_line


def ran_on(settings: Mapping[str, str]) -> str:
    """A suite's backend and device, as in `torch on cuda:0 (sm_90)`."""
    device, target = settings.get("device"), settings.get("target")
    text = f"{settings.get('backend')} on {device}"
    return on_one_line(text if target in (None, device) else f"{text} ({target})", 300)
