"""A process's own peak memory. The peers import it too, so it needs only the standard library."""

import re
import resource
import sys
from pathlib import Path


def peak_bytes() -> int:
    """The most resident memory that this process has had, without its parent's or children's."""
    if sys.platform == "darwin":  # It has no /proc.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux starts ru_maxrss from the parent's peak, while VmHWM starts anew with each program.
    [kibibytes] = re.findall(r"^VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    return 1024 * int(kibibytes)
