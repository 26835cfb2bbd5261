import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_manuals_examples(tmp_path, monkeypatch):
    """They are marked `py`, which the test of the other pages passes over."""
    monkeypatch.chdir(tmp_path)
    text = "".join((ROOT / name).read_text() for name in ("docs/pytorch.md", "README.md"))
    blocks, names = re.findall(r"```py\n(.*?)```", text, re.DOTALL), {}
    for block in blocks:
        exec(block, names)
    assert len(blocks) == 3 and names["y"].shape == (7, 3)
