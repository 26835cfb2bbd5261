"""Tells, in a microsecond, whether a weight's values have changed.

A tensor's version misses a write through `.data` or NumPy. But any access for writing ends a
storage's copy-on-write state, so that state serves as a dirty bit. With no other owner, nothing is
ever copied.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

_is_untouched = torch._C._is_cow_tensor

_DIGESTS: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()  # by storage
_SHARED: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # those that cannot be watched
_MAPPED: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # the memory that each had before


def fingerprint(tensor: Any) -> Hashable | None:
    """Return what differs if the values do, or None if they could change unnoticed."""
    storage = tensor.untyped_storage()
    if _is_untouched(tensor) and (digest := _DIGESTS.get(storage)):
        return digest, tensor.storage_offset()
    if storage in _SHARED or not _take_over(storage):
        return None
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    _DIGESTS[storage] = digest = hashlib.sha256(memory).digest()
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # another allocator's memory, such as the kind that processes share
        _SHARED[storage] = True
        return None
    return digest, tensor.storage_offset()


def _take_over(storage: Any) -> bool:
    """Say whether only PyTorch can write to a storage. One that NumPy shares is not resizable.

    Nor is one that lies in a checkpoint's file, as safetensors leaves it. That one is moved.
    """
    if storage.resizable():
        return True
    if storage in _MAPPED or not _is_in_private_file(storage.data_ptr()):
        _SHARED[storage] = True
        return False
    _MAPPED[storage] = copy = storage.clone()
    storage._swap_data_ptr_(copy)
    return True


def _is_in_private_file(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(text, 16) for text in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
