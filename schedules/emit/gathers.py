"""Loads of vectors whose lanes do not lie side by side, each in the quickest way that applies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING

from tvm import tirx

from ...ir import symbolic
from ...ir.symbolic import Apply, Atom, Extent, estimate
from .kernel import Condition, Lanes, both
from .values import Value, item_bytes, vector_type

if TYPE_CHECKING:
    from .memory import Memory

# A load and a shuffle cost as much as this many lanes that are loaded one by one.
_LANES_PER_SHUFFLE = 2
# Past this many loads for each register of the result, LLVM's shuffles are slow to build and run.
_MAX_LOADS_PER_REGISTER = 8
# For each lane of a gather instruction, by `Cpu.has_slow_gathers`.
_GATHER_CYCLES = {False: 0.8, True: 2}

# TVM has no vectors of pointers, so this function, which is inlined, makes them.
_GATHER = """
declare {values} @llvm.masked.gather.v{width}i{bits}.v{width}p0(
  <{width} x ptr>, i32, <{width} x i1>, {values})
define {values} @{name}(i64 %start, <{width} x i64> %at, <{width} x i8> %active) alwaysinline {{
  %base = inttoptr i64 %start to ptr
  %places = getelementptr i{bits}, ptr %base, <{width} x i64> %at
  %mask = icmp ne <{width} x i8> %active, zeroinitializer
  %found = call {values} @llvm.masked.gather.v{width}i{bits}.v{width}p0(
    <{width} x ptr> %places, i32 1, <{width} x i1> %mask, {values} zeroinitializer)
  ret {values} %found
}}
"""
_BYTE_SHUFFLES = {
    16: ("ssse3", "llvm.x86.ssse3.pshuf.b.128"),
    32: ("avx2", "llvm.x86.avx2.pshuf.b"),
    64: ("avx512bw", "llvm.x86.avx512.pshuf.b.512"),
}


def load(memory: Memory, position: Extent, lanes: Lanes) -> Value:
    for way in _looked_up, _shuffled, _mostly_contiguous:
        if (value := way(memory, position, lanes)) is not None:
            return value
    return _gathered(memory, position, lanes)


def _looked_up(memory: Memory, position: Extent, lanes: Lanes) -> Value | None:
    """Look bytes up in a table of 256, by shuffles of its parts."""
    k = memory.kernel
    index = k.data_of(position)
    is_table = memory.shape == (256,) and item_bytes(memory.dtype) == 1
    if not is_table or index is None or index.dtype != "uint8":
        return None

    def part(start: int, length: int) -> Value:
        whole = k.lanes(length)
        return memory.load(start + whole.index, whole).reinterpret("uint8")

    if "avx512vbmi" in k.cpu.features and index.width <= 64:
        wide, name = index.resized(64), "llvm.x86.avx512.vpermi2var.qi.512"
        low, high = (part(i, 64).intrinsic(name, wide, part(i + 64, 64)) for i in (0, 128))
        return (wide < 128).select(low, high).resized(lanes.width).reinterpret(memory.dtype)
    feature, name = _BYTE_SHUFFLES.get(index.width, ("", ""))
    if feature not in k.cpu.features:
        return None
    found = []
    for start in range(0, 256, 16):
        sixteen, copies = part(start, 16), index.width // 16
        repeated = sixteen.shuffle([*range(16)] * copies, *[sixteen] * (copies - 1))
        # An index outside this part gets its high bit set, for which the shuffle gives 0.
        found.append(repeated.intrinsic(name, (index - start).intrinsic("llvm.uadd.sat", 0x70)))
    return reduce(Value.__or__, found).reinterpret(memory.dtype)


def _shuffled(memory: Memory, position: Extent, lanes: Lanes) -> Value | None:
    """Where the lanes lie at fixed places in a few short runs, load those and shuffle them."""
    k, count = memory.kernel, lanes.count
    if not isinstance(count, int) or lanes.condition is not None or k.is_from_data(position):
        return None
    register = k.width(memory.dtype)
    most = min(count // _LANES_PER_SHUFFLE, _MAX_LOADS_PER_REGISTER * -(-count // register))
    places, offsets = [], defaultdict(set)
    for lane in range(count):
        place = k.in_lane(position, lane)
        offset = dict(symbolic.terms(place)).get((), 0)
        places.append((place - offset, offset))
        offsets[place - offset].add(offset)
        if len(offsets) > most:
            return None
    # Each load ends on an element that is wanted, so it stays inside the tensor.
    runs: list[tuple[Extent, int, int]] = []
    for base, wanted in offsets.items():
        while wanted:
            first = min(wanted)
            covered = {offset for offset in wanted if offset < first + register}
            span = min(register, max(wanted) + 1 - first)
            whole = 1 << (span - 1).bit_length()
            if span < whole and runs and runs[-1][0] == base and runs[-1][2] >= whole - span:
                first, span = first + span - whole, whole
            runs.append((base, first, span))
            wanted = wanted - covered
    if len(runs) > most:
        return None
    width, vectors = 1 << (max(span for *_, span in runs) - 1).bit_length(), []
    sources: dict[tuple[Extent, int], int] = {}
    for number, (base, first, span) in enumerate(runs):
        part = k.lanes(width, span)
        vectors.append(memory.load(base + first + part.index, part).broadcast(width))
        sources |= {(base, first + i): number * width + i for i in range(span)}
    picks = [sources[places[min(lane, count - 1)]] for lane in range(lanes.width)]
    vectors += [vectors[-1]] * (-(-lanes.width // width) - len(vectors))  # TVM wants as many lanes
    k.spend(len(runs))
    if item_bytes(memory.dtype) == 2 and width == lanes.width and len(vectors) > 2:
        return _shuffled_in_pairs(vectors, picks)
    return vectors[0].shuffle(picks, *vectors[1:])


def _shuffled_in_pairs(vectors: list[Value], picks: list[int]) -> Value:
    """Given more than two vectors of 16-bit elements at once, LLVM moves each lane by itself."""
    width, (result, *others) = len(picks), (x.reinterpret("uint16") for x in vectors)
    held = [pick % width for pick in picks]
    for number, vector in enumerate(others, 1):
        taken = [
            width + pick % width if pick // width == number else held[i]
            for i, pick in enumerate(picks)
        ]
        result, held = result.shuffle(taken, vector), list(range(width))
    return result.reinterpret(vectors[0].dtype)


def _mostly_contiguous(memory: Memory, position: Extent, lanes: Lanes) -> Value | None:
    """Where only a vector that meets an edge or the end of a row is irregular, test for that."""
    k = memory.kernel
    conditions: list[Condition] = [True]
    chances = [1.0]

    def between_ends(difference: Extent, holds: Callable[[Extent], Condition]) -> None:
        conditions.extend(holds(k.in_lane(difference, lane)) for lane in (0, lanes.width - 1))

    def straightened(value: Extent) -> Extent:
        if not k.varies(value):
            return value
        return sum(symbolic.product(map(straight, x)) * n for x, n in symbolic.terms(value))

    def straight(atom: Atom) -> Extent:
        if not isinstance(atom, Apply) or not k.varies(symbolic.lift(atom)):
            return symbolic.lift(atom)
        left, right = straightened(atom.left), straightened(atom.right)
        steps = [k.lane_step(x, lanes) for x in (left, right)]
        if atom.function in ("min", "max") and None not in steps and 1 in steps:
            kept, other = (left, right) if steps[0] == 1 else (right, left)
            margin = other - kept if atom.function == "min" else kept - other
            between_ends(margin, lambda x: k.less(-1, x))
            chances.append(1 - lanes.width / symbolic.TYPICAL_EXTENT / 2)
            return kept
        if atom.function in ("div", "mod") and steps[1] == 0 and steps[0] in (0, 1):
            first = k.in_lane(left, 0)
            if steps[0] == 1:
                conditions.append(k.less(first % right + lanes.width - 1, right))
                chances.append(max(1 - lanes.width / max(estimate(right), 1), 0))
            return first // right if atom.function == "div" else first % right + left - first
        return symbolic.lift(atom)

    if k.is_from_data(position) or k.lane_step(position, lanes) is not None:
        return None
    plain, chance = straightened(position), min(chances)
    if chance < 0.5 or k.lane_step(plain, lanes) is None:
        return None
    result = k.variable(memory.dtype, lanes.width)
    k.branch(
        reduce(both, conditions),
        lambda: result.set(memory.load(plain, lanes)),
        lambda: result.set(_gathered(memory, position, lanes)),
        chance,
    )
    return result.value


def _gathered(memory: Memory, position: Extent, lanes: Lanes) -> Value:
    k, width, bits = memory.kernel, lanes.width, 8 * item_bytes(memory.dtype)
    is_plain = lanes.count == width and lanes.condition is None
    if (
        not k.cpu.has_gathers
        or (k.cpu.has_slow_gathers and is_plain and k.lane_step(position, lanes) is not None)
        or bits < 32
        or width.bit_count() > 1
        or k.divisions_of_lanes(position)
    ):
        return memory.load_each_lane(position, lanes)
    name = f"kiln_gather_{width}x{bits}"
    k.llvm_imports.add(
        _GATHER.format(name=name, width=width, bits=bits, values=f"<{width} x i{bits}>")
    )
    mask = k.mask(lanes)
    active = k.constant(1, "uint8") if mask is None else mask.cast("uint8")
    operands = (x.broadcast(width).expr for x in (k.index_value(position, lanes), active))
    call = tirx.call_extern(vector_type(f"int{bits}", width), name, memory.start, *operands)
    k.spend(_GATHER_CYCLES[k.cpu.has_slow_gathers] * width)
    return k.hold(call, f"int{bits}", width).reinterpret(memory.dtype)
