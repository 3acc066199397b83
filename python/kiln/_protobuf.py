"""Serialises an ONNX model of any size. Protobuf stops at 2 GB, but Kiln's reader does not."""

from collections.abc import Iterator
from typing import Any

from kiln._errors import Error

_LENGTH_DELIMITED = 2


def serialise(model: Any) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        pass
    try:
        return b"".join(_encode(model))
    except (EncodeError, ValueError):
        raise Error(
            "model.onnx: error: a list of values in the model is over protobuf's limit of 2 GB; "
            "store that tensor as raw_data, or as external data and give the model's path"
        ) from None


def _encode(message: Any) -> Iterator[bytes]:
    """Writes the frames of nested messages and of `raw_data`, and leaves the rest to protobuf."""
    for field, value in message.ListFields():
        if field.name == "raw_data":
            yield from _frame(field.number, [value])
        elif field.message_type:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _frame(field.number, list(_encode(item)))
        else:
            yield type(message)(**{field.name: value}).SerializeToString()


def _frame(number: int, parts: list[bytes]) -> list[bytes]:
    return [_varint(number << 3 | _LENGTH_DELIMITED), _varint(sum(map(len, parts))), *parts]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
