"""Names the processor that a measurement was made on."""

from __future__ import annotations

import os
import re
from pathlib import Path


def cpu_model() -> str:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        text = ""
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", text, re.MULTILINE))
    name: str = fields.get("model name", os.uname().machine)
    # A virtual machine often gives only the brand, which spans many generations.
    numbers = [
        f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields
    ]
    return f"{name} ({', '.join(numbers).replace('cpu ', '')})" if numbers else name
