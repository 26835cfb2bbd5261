"""The schedules and the C runtime agree on when a launch is worth a second thread."""

import re
from importlib.resources import files

from nnkiln.schedules.emit import builder


def test_the_schedules_know_the_cost_from_which_the_runtime_uses_threads():
    source = (files("nnkiln.runtime") / "csrc" / "resize.c").read_text()
    (per_thread,) = re.findall(r"CYCLES_PER_THREAD = (\d+)", source)
    assert 2 * int(per_thread) == builder._THREADED_CYCLES
