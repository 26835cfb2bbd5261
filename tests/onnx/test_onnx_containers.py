"""Sequences and optionals that stay inside the graph."""

import numpy as np
import pytest
from onnx import parser

import nnkiln

CONSTANTS = """
    zero = Constant <value = int64[1] {0}> ()
    one = Constant <value = int64[1] {1}> ()
    first = Constant <value = int64 {0}> ()
    two = Constant <value = int64 {2}> ()
    last = Constant <value = int64 {-1}> ()
    yes = Constant <value = bool {1}> ()
"""


def add(m, text):
    m.graph.node.extend(parser.parse_graph(f"g () => () {{ {CONSTANTS} {text} }}").node)


def test_sequences_of_a_fixed_length_and_splits(sketch):
    m = sketch()
    m.input(m.normal(5, 3), ["n", 3], "x")
    m.input(m.normal(2, 3), name="y")
    m.input(np.int64(1), name="at")
    m.input(np.int64([1, 0, 2]), ["parts"], "sizes")
    add(
        m,
        """
        pair = SequenceConstruct (x, y)
        three = SequenceInsert (pair, y, first)
        less = SequenceErase (three, at)
        joined = ConcatFromSequence <axis = 0> (less)
        picked = SequenceAt (three, at)
        columns = SplitToSequence <axis = 1, keepdims = 0> (x)
        column = SequenceAt (columns, last)
        chunks = SplitToSequence (x, two)
        count = SequenceLength (chunks)
        tail = SequenceAt (chunks, last)
        more = SequenceInsert (chunks, y, at)
        again = ConcatFromSequence <axis = 0> (more)
        uneven = SplitToSequence <axis = 1> (x, sizes)
        fewer = SequenceErase (uneven, first)
        rest = ConcatFromSequence <axis = 1> (fewer)
        single = Constant <value = int64 {1}> ()
        rows = SplitToSequence <keepdims = 0> (x, single)
        negated = SequenceMap (rows) <body = b (float[3] r) => (float[3] s) { s = Neg (r) }>
        turned = ConcatFromSequence <axis = -1, new_axis = 1> (negated)
        """,
    )
    outputs = ["joined", "picked", "column", "count", "tail", "again", "turned", "rest"]
    m.check({"x": m.normal(4, 3), "at": np.array(-1)}, {"x": m.normal(1, 3)}, outputs=outputs)
    m.check_fails({"at": np.array(3)}, "the position is 3 in a sequence of 3")


def test_loops_and_branches_carry_them(sketch):
    m = sketch()
    m.input(m.normal(4, 3), ["n", 3], "x")
    m.input(np.int64(3), name="turns")
    m.input(True, name="p")
    add(
        m,
        """
        start = SequenceConstruct (x)
        none = SequenceEmpty ()
        rows, heads = Loop (turns, yes, none, none) <body = b (
            int64 i, bool c, seq(float[]) r, seq(float[]) h
        ) => (bool c1, seq(float[]) r1, seq(float[]) h1) {
            c1 = Identity (c)
            row = Gather (x, i)
            r1 = SequenceInsert (r, row)
            end = Add (i, one)
            head = Slice (x, zero, end)
            h1 = SequenceInsert (h, head)
        }>
        grown = Loop (turns, yes, start) <body = g (
            int64 j, bool d, seq(float[]) s
        ) => (bool d1, seq(float[]) s1) {
            d1 = Identity (d)
            before = SequenceAt (s, last)
            after = Add (before, x)
            s1 = SequenceInsert (s, after)
        }>
        sums = ConcatFromSequence <axis = 1> (grown)
        stack = ConcatFromSequence <axis = 1, new_axis = 1> (rows)
        ragged = ConcatFromSequence <axis = 0> (heads)
        some, maybe = If (p) <
            then_branch = t () => (seq(float[]) t0, optional(float[]) t1) {
                t0 = SequenceConstruct (x, x)
                t1 = Optional (x)
            },
            else_branch = e () => (seq(float[]) e0, optional(float[]) e1) {
                e0 = Identity (heads)
                e1 = Optional <type = float[]> ()
            }>
        end_of_some = SequenceAt (some, last)
        has = OptionalHasElement (maybe)
        held = If (has) <
            then_branch = u () => (float[] u0) { u0 = OptionalGetElement (maybe) },
            else_branch = v () => (float[] v0) { v0 = Neg (x) }>
        """.replace("float[]", "float[?,?]").replace("(float[?,?]) r", "(float[?]) r"),
    )
    feeds = {"turns": np.array(1)}, {"p": np.array(False), "turns": np.array(4)}
    m.check(*feeds, outputs=["sums", "stack", "ragged", "end_of_some", "has", "held"])
    m.check_fails({"turns": np.array(0)}, "the sequence is empty")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = SequenceConstruct (x)", 'output "y" is a sequence'),
        ("s = SequenceConstruct (x) y = Relu (s)", "is a sequence; it must be a tensor"),
        ("y = SequenceLength (x)", "is a tensor; it must be a sequence"),
        ("s = SequenceConstruct (x) y = SequenceAt (s, two)", "it must be from -1 to 0"),
        ("s = SequenceEmpty <dtype = 7> () y = SequenceInsert (s, x)", "cast them to one dtype"),
        ("s = Optional <type = float[2]> () y = OptionalGetElement (s)", "the optional is empty"),
    ],
)
def test_refusals(sketch, tmp_path, text, message):
    m = sketch()
    m.input(m.normal(2), name="x")
    add(m, text)
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(m.model(["y"]), tmp_path / "model.so")
