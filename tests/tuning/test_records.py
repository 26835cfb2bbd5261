"""The file of records, and what `compile` makes of it."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.codegen.records import (
    Record,
    RecordWarning,
    append_records,
    read_records,
    records_for,
    target_key,
)
from nnkiln.runtime.description import read_description
from nnkiln.targets.catalog import resolve

HOST = resolve("host")
WEIGHT = np.random.default_rng(0).standard_normal((24, 40), np.float32)
# Users' files hold keys like this one, so its form must not change.
PROBLEM = "dot(float32[12,24], constant float32[24,40]) -> float32[12,40]"
WON = Record(PROBLEM, target_key(HOST), 1, {"block": "1"}, ("block",), "won", 1.5, 100.0)


def with_tile(rows, **fields):
    columns = HOST.vector_bytes // 4
    return replace(WON, choices={"tile": f"{rows}x{columns}"}, changed=("tile",), **fields)


def line(record=WON, **fields):
    return json.dumps({"version": 1, **vars(record), **fields}).encode()


def compiled(folder, *records, rows=12, **options):
    """Return the rows of the tile if one kernel followed a record, having checked the result."""
    b = nnkiln.Builder()
    b.output(b.matmul(b.input("x", "float32", (rows, 24)), WEIGHT), name="y")
    path, stages = folder / "r.jsonl", {}
    path.write_bytes(b"\n".join(map(line, records)))
    library = nnkiln.compile(
        b, folder / "m.so", records=path, progress=lambda s, *n: stages.update({s: n}), **options
    )
    x = np.random.default_rng(1).standard_normal((12, 24), np.float32)
    with nnkiln.load(library) as net:
        np.testing.assert_allclose(net.run([x])[0], x.astype(np.float64) @ WEIGHT, atol=2e-5)
    (step,) = read_description(library).steps
    return int(step.schedule.split()[1].partition("x")[0]) if stages["records"] == (1, 1) else None


def test_joined_files_read_without_a_warning(tmp_path):
    path, mark = tmp_path / "r.jsonl", b"\xef\xbb\xbf"
    path.write_bytes(
        mark
        + line()
        + b"\r\n\r\n  \n"
        + line()
        + mark
        + line(note="x", version=1.0, threads=1.0)
        + b"\r"
        + line()
    )
    with warnings.catch_warnings(action="error"):
        assert read_records(path) == [WON] * 4


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (line()[:50], "torn"),
        (b"\xff\x00\xfe", "torn"),
        (b"[" * 100_000, "torn"),
        (b"[1]", "not a tuning record"),
        (line(version=2), "not of version 1"),
        (line(version="1"), 'not a tuning record: version is "1"; give 1'),
        (line(choices={"block": 1}), 'not a tuning record: choices is {"block": 1}; give an'),
        (line(changed=["tile"]), 'not a tuning record: changed has "tile"'),
        (line(verdict="Won"), 'not a tuning record: verdict is "Won"; give one of won, lost'),
        (line(speedup=float("nan")), "not a tuning record: speedup is NaN"),
        (line(time=10**400), r"not a tuning record: time is 10{39}\.\.\.; give a finite"),
        (line(threads=0), "not a tuning record: threads is 0"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_skipped_and_spoils_no_later_one(tmp_path, bad, reason):
    path = tmp_path / "r.jsonl"
    path.write_bytes(line() + b"\n" + bad)
    append_records(path, [WON])
    with pytest.warns(RecordWarning, match=f"line 2: {reason}"):
        assert read_records(path) == [WON, WON]


def test_records_are_for_one_target_and_one_count_of_threads(tmp_path, monkeypatch):
    path = tmp_path / "r.jsonl"
    append_records(path, [WON, replace(WON, threads=8)])
    monkeypatch.setattr("nnkiln.compiler.codegen.records.usable_cores", lambda: 6)
    assert records_for(path, HOST, 1) == [WON]
    assert records_for(path, HOST, None) == [replace(WON, threads=8)]
    with pytest.warns(RecordWarning, match="threads=1 and 8, not 2"):
        assert records_for(path, HOST, 2) == []
    with pytest.warns(RecordWarning, match="skipped 2 records for 'host .*, not 'aarch64'"):
        assert records_for(path, resolve("aarch64"), 1) == []


def test_the_best_record_that_stands_is_used_in_any_order(tmp_path):
    records = [with_tile(2), with_tile(3, speedup=2), with_tile(3, verdict="withdrawn", time=200)]
    assert compiled(tmp_path, *records[:2]) == 3
    assert compiled(tmp_path, *records) == compiled(tmp_path, *reversed(records)) == 2
    assert compiled(tmp_path, with_tile(2, verdict="lost")) is None
    assert compiled(tmp_path, with_tile(2, problem=PROBLEM.replace("12", "13"))) is None


def test_a_schedule_that_is_gone_gives_way_to_the_next_best(tmp_path):
    gone = replace(WON, choices={"algorithm": "strassen"}, changed=("algorithm",), speedup=3)
    unasked = replace(WON, choices={"colour": "red"}, changed=("colour",), speedup=2)
    with pytest.warns(RecordWarning, match="no longer offered"):
        assert compiled(tmp_path, gone, unasked, with_tile(2)) == 2


def test_records_cross_between_fixed_and_dynamic_extents(tmp_path):
    dynamic = PROBLEM.replace("12", "~12")
    assert compiled(tmp_path, with_tile(2), rows="n") == 2
    assert compiled(tmp_path, with_tile(2, problem=dynamic)) == 2
    own = with_tile(3, problem=dynamic, speedup=1.1)
    assert compiled(tmp_path, with_tile(2), own, rows="n") == 3
    hurt = with_tile(3, problem=PROBLEM.replace("12", "~99"), verdict="withdrawn", time=200)
    assert compiled(tmp_path, own, hurt, rows="n") is None


def test_missing_records_are_refused(tmp_path):
    with pytest.raises(nnkiln.Error, match=r"cannot read the records .*none\.jsonl"):
        nnkiln.compile(nnkiln.Builder(), tmp_path / "m.so", records=tmp_path / "none.jsonl")
