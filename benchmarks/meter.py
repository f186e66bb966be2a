"""The half of the harness that runs inside a measured process.

It needs only the standard library, so it works in any environment. It owns the process's standard
input and output: every line that comes in is answered with one line of JSON.
"""

import json
import os
import resource
import sys
import threading
import time
from pathlib import Path


def ready(**details: str) -> None:
    """Say that start-up is over, and start counting CPU time.

    The process ends when the harness closes its input, so it cannot outlive the harness.
    """
    threading.Thread(target=_answer, args=[time.process_time()], daemon=True).start()
    report(**details)


def report(**details: object) -> None:
    """Send *details* to the harness, which must `read` them before it asks for the usage."""
    print(json.dumps(details), flush=True)


def _answer(cpu_at_start: float) -> None:
    for _ in sys.stdin:
        usage = {"cpu": time.process_time() - cpu_at_start, "peak_rss": _peak_rss()}
        print(json.dumps(usage), flush=True)
    os._exit(0)


def _peak_rss() -> int:
    if sys.platform == "linux":
        # Linux carries ru_maxrss across exec, so it can report the parent's peak.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # In bytes, on macOS.
