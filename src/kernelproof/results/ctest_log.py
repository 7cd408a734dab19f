"""Find the whole output of CTest's entries, which its XML cuts short and its LastTest.log keeps."""

import re
from pathlib import Path

from kernelproof.config.text import read_log
from kernelproof.errors import InputError

_LOG = "Testing/Temporary/LastTest.log"
_MOST_LEAD_S = 60  # CTest ends its log just before it writes the XML.
_ENTRY = re.compile(r'^"(.*)" start time: .*\nOutput:\n-{58}\n', re.MULTILINE)
_END = "<end of output>\nTest time"


def whole_outputs(xml: Path) -> dict[str, str]:
    """Return each entry's output by its name, or nothing if the log of the run that wrote `xml` is not found.

    The log is in the build folder, which is that of the XML or lies directly in it.
    """
    try:
        written_s = xml.stat().st_mtime
        logs = [xml.parent / _LOG, *xml.parent.glob(f"*/{_LOG}")]
        leads_s = {log: written_s - log.stat().st_mtime for log in logs if log.is_file()}
        of_this_run = [log for log, lead_s in leads_s.items() if 0 <= lead_s <= _MOST_LEAD_S]
        if not of_this_run:
            return {}
        text = read_log(min(of_this_run, key=leads_s.__getitem__))
    except (OSError, InputError):
        return {}
    _, *parts = _ENTRY.split(text)
    return {name: rest.partition(_END)[0] for name, rest in zip(parts[::2], parts[1::2], strict=True) if _END in rest}
