import pytest

from .surface import breaks, read_record, surface


def test_every_released_name_still_takes_what_it_took():
    assert list(breaks(read_record(), surface())) == []


def test_every_public_name_is_recorded():
    assert surface() == read_record(), "run: python -m tests.compatibility.surface"


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        ("a b=1 * c=2", False),
        ("a=0 b=1 d=5 * c=2 e=3", False),
        ("a b=1 c=2 *", False),
        ("a b=1 *", True),
        ("a b=2 * c=2", True),
        ("a b * c=2", True),
        ("a d=5 b=1 * c=2", True),
        ("a * b=1 c=2", True),
        ("a b=1 * c=2 e", True),
    ],
)
def test_what_counts_as_a_break(now, is_break):
    released = {"f()": ["a", "b=1", "*", "c=2"]}
    assert any(breaks(released, {"f()": now.split()})) == is_break
