"""The order of elements, and a sort for procedures that rank them."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from ...ir import scalar
from ...ir.symbolic import Extent
from ...ir.te import Scalar, dtype_of, int64, to_tir
from .procedures import Array, Procedure

# Up to this many keys, the radix sort's passes over its 256 counts take longer than insertion.
_MAX_INSERTED = 48


def sorts_before(a: Scalar, b: Scalar) -> Scalar:
    """The order of `np.sort`: NaN is after every number, and false before true."""
    if dtype_of(a) == "bool":
        return scalar.logical_and(scalar.logical_not(a), b)
    if not scalar.is_float(a):
        return scalar.less(a, b)
    # No comparison is negated here or below: stock TVM would turn `not a < b` into `b <= a`.
    ends_in_nan = scalar.logical_and(scalar.is_nan(b), scalar.logical_not(scalar.is_nan(a)))
    return scalar.logical_or(scalar.less(a, b), ends_in_nan)


def outranks(
    beats: Callable[[Scalar, Scalar], Scalar], a: Scalar, b: Scalar, wins_tie: Scalar
) -> Scalar:
    """Say whether `a` beats `b`, or they tie and `wins_tie` holds. Two NaNs tie."""
    both_nan = scalar.logical_and(scalar.is_nan(a), scalar.is_nan(b))
    ties = scalar.logical_or(scalar.equal(a, b), both_nan)
    return scalar.logical_or(beats(a, b), scalar.logical_and(ties, wins_tie))


def sort_key(x: Scalar, descending: bool = False) -> Scalar:
    """Return an int64 that is in the order of `sorts_before`, and equal where elements tie."""
    if scalar.is_float(x):
        wide = x if dtype_of(x) == "float64" else scalar.cast(x, "float32")
        signed = dtype_of(wide).replace("float", "int")
        bits, most = tirx.reinterpret(signed, wide), scalar.highest(signed)
        size = tirx.BitwiseAnd(bits, most)
        key = scalar.select(scalar.less(bits, 0), scalar.negative(size), size)
        key = scalar.cast(scalar.select(scalar.is_nan(wide), most, key), "int64")
        if signed == "int32":  # so that the high bytes are alike, and need no pass
            key += int64(2**31)
    else:
        key = scalar.cast(x, "int64")
        if dtype_of(x) == "uint64":
            key = tirx.BitwiseXor(key, scalar.lowest("int64"))
    return tirx.BitwiseNot(key) if descending else key


class SortBuffer:
    """Indices with their keys, and a stable sort of them."""

    def __init__(self, p: Procedure, capacity: Extent) -> None:
        self._p = p
        self._keys, self._items = (p.array("int64", [2, capacity]) for _ in range(2))
        self._side, self.size = p.variable(0), p.variable(0)

    def key(self, place: Scalar | int) -> Scalar:
        return self._keys[self._side.value, place]

    def item(self, place: Scalar | int) -> Scalar:
        return self._items[self._side.value, place]

    def put(self, place: Scalar, key: Scalar, item: Scalar) -> None:
        self._keys[self._side.value, place], self._items[self._side.value, place] = key, item

    def append(self, key: Scalar, item: Scalar, is_kept: Scalar | None = None) -> None:
        """With `is_kept` there must be room either way, which spares a branch."""
        self.put(self.size.value, key, item)
        self.size.set(self.size.value + (1 if is_kept is None else scalar.cast(is_kept, "int64")))

    def sort(self) -> None:
        with self._p.when(self.size.value <= _MAX_INSERTED):
            self._sort_by_insertion()
        with self._p.when(self.size.value > _MAX_INSERTED):
            self._sort_by_digits()

    def prune(self, count: Extent, limit: Extent) -> Scalar:
        """Keep the first `count` in sorted order, among fewer than `limit` in all.

        Return the largest key that is kept. Equal keys stay in their order.
        """
        p, size = self._p, self._p.let(self.size.value)
        low, high = p.variable(self.key(0)), p.variable(self.key(0))
        with p.loop(size) as i:
            low.set(tirx.min(low.value, self.key(i)))
            high.set(tirx.max(high.value, self.key(i)))
        shift = p.variable(56)  # from the top down, so that no difference overflows
        finer = tirx.max(shift.value - 1, int64(0))
        has_room = (high.value >> finer) - (low.value >> finer) < 256
        with p.repeat_while(scalar.logical_and(shift.value > 0, has_room)):
            shift.set(finer)

        def bucket(key: Scalar) -> Scalar:
            return p.let((key >> shift.value) - (low.value >> shift.value))

        counts, last, total = p.array("int64", [256]), p.variable(-1), p.variable(0)
        self._histogram(counts, bucket)
        with p.repeat_while(total.value < to_tir(count)):
            last.set(last.value + 1)
            total.set(total.value + counts[last.value])
        self.size.set(int64(0))
        high.set(low.value)
        with p.loop(size) as i:
            key, item = p.let(self.key(i)), p.let(self.item(i))
            is_kept = bucket(key) <= last.value
            self.append(key, item, is_kept)
            high.set(tirx.max(high.value, scalar.select(is_kept, key, low.value)))
        with p.when(self.size.value >= to_tir((count + limit + 1) // 2)):  # the bucket is crowded
            self.sort()
            self.size.set(to_tir(count))
            high.set(self.key(self.size.value - 1))
        return high.value

    def insert(self, key: Scalar, item: Scalar, most: Extent) -> Scalar:
        """Add to sorted keys, in place of the last if there are `most`. Return the new last."""
        last = self._p.let(tirx.min(self.size.value, to_tir(most - 1)))
        self._sink(key, item, last)
        self.size.set(last + 1)
        return self.key(last)

    def _sort_by_insertion(self) -> None:
        with self._p.loop(self.size.value) as i:
            self._sink(self.key(i), self.item(i), i)

    def _sink(self, key: Scalar, item: Scalar, start: Scalar) -> None:
        p = self._p
        key, item, place = p.let(key), p.let(item), p.variable(start)
        before = tirx.max(place.value - 1, int64(0))
        with p.repeat_while(scalar.logical_and(place.value > 0, key < self.key(before))):
            self.put(place.value, self.key(before), self.item(before))
            place.set(before)
        self.put(place.value, key, item)

    def _histogram(self, counts: Array, bucket: Callable[[Scalar], Scalar]) -> None:
        with self._p.loop(256, independent=True) as d:
            counts[d] = int64(0)
        with self._p.loop(self.size.value) as i:
            found = bucket(self.key(i))
            counts[found] += 1

    def _sort_by_digits(self) -> None:
        """A radix sort from the lowest byte up, which skips a byte that all keys share."""
        p, size = self._p, self.size.value
        starts, differing = p.array("int64", [256]), p.variable(0)
        with p.loop(size) as i:
            differing.set(differing.value | (self.key(i) ^ self.key(0)))
        with p.loop(8) as byte, p.when((differing.value >> 8 * byte) & 255 > 0):
            sign = p.let(scalar.select(byte < 7, int64(0), int64(128)))

            def digit(key: Scalar) -> Scalar:
                return p.let((key >> 8 * byte) & 255 ^ sign)

            self._histogram(starts, digit)
            total = p.variable(0)
            with p.loop(256) as d:
                count = p.let(starts[d])
                starts[d] = total.value
                total.set(total.value + count)
            other = p.let(1 - self._side.value)
            with p.loop(size) as i:
                found = digit(self.key(i))
                place = p.let(starts[found])
                self._keys[other, place], self._items[other, place] = self.key(i), self.item(i)
                starts[found] = place + 1
            self._side.set(other)
