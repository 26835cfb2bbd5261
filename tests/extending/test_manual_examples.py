"""The code in the manual and in examples/ runs, and its own assertions hold."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["nnrt.md", "extending.md"])
def test_a_pages_examples(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert any("assert" in block for block in blocks)
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), {})


def test_the_custom_operator_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "custom_operator.py"), run_name="__main__")
    assert capsys.readouterr().out == "Builder: matches NumPy\nONNX: matches NumPy\n"
