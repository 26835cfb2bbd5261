"""Names that are not UTF-8, which protobuf hands over as bytes, become text with escapes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import Message  # type: ignore[import-untyped]

_TENSOR_NAME = onnx.TensorProto.DESCRIPTOR.fields_by_name["name"]


def with_text_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """As `escape_names`, for a caller's model, which must stay as it is."""
    if all(isinstance(name, str) for *_, name in _names(model)):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    escape_names(copy)
    return copy


def escape_names(model: onnx.ModelProto) -> None:
    """Names that differ still do afterwards."""
    if not (broken := [place for place in _names(model) if isinstance(place[-1], bytes)]):
        return
    taken = {name for *_, name in _names(model)}
    spellings: dict[str | bytes, str] = {}
    for message, field, position, name in broken:
        if isinstance(name, bytes) and name not in spellings:
            text = name.decode(errors="backslashreplace")
            while text in taken:
                text += "_"
            taken.add(text)
            spellings[name] = text
        if position is None:
            setattr(message, field, spellings[name])
        else:
            getattr(message, field)[position] = spellings[name]


def messages_in(model: onnx.ModelProto) -> Iterator[Any]:
    """Yield the model and all that is in it, but for what is inside a tensor."""
    pending: list[Any] = [model]
    while pending:
        yield (message := pending.pop())
        for field, value in _fields(message):
            if field.type == field.TYPE_MESSAGE:
                pending += [value] if isinstance(value, Message) else value


def _fields(message: Any) -> Any:
    is_tensor = isinstance(message, onnx.TensorProto)  # listing its fields would copy its data
    return [(_TENSOR_NAME, message.name)] if is_tensor else message.ListFields()


def _names(model: onnx.ModelProto) -> Iterator[tuple[Any, str, int | None, str | bytes]]:
    """Yield each string with its message, its field, and its position if the field is a list."""
    for message in messages_in(model):
        for field, value in _fields(message):
            if field.type == field.TYPE_STRING and isinstance(value, str | bytes):
                yield message, field.name, None, value
            elif field.type == field.TYPE_STRING:
                yield from ((message, field.name, i, name) for i, name in enumerate(value))
