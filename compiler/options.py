"""What the user chooses about a compile."""

from __future__ import annotations

from collections.abc import Sequence

from ..targets.catalog import resolve
from ..targets.custom import customize_target
from ..targets.gpu import Target, host_of
from ..toolchain.cc import find_driver


def find_target(
    name: str, mcpu: str | None, mattr: str | Sequence[str] | None, cc: str | None
) -> Target:
    target = resolve(name)
    driver = () if cc is None else find_driver(cc, host_of(target))
    return customize_target(target, mcpu, mattr, driver)
