"""Reading and editing the image files of a CRIU dump.

An image is a header and a series of Protocol Buffers messages, each after its length. Only a few fields are needed, so
messages are handled as their numbered fields, without CRIU's schemas. Fields that are not edited keep their values.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

type CriuMessage = dict[int, list[int | bytes]]
"""The values of each field, by its number."""

_VARINT, _BYTES = 0, 2
_COMMON_MAGIC = 0x54564319
_LENGTH = struct.Struct("<I")


def entries(image: Path) -> Iterator[CriuMessage]:
    """Yield the messages of an image file. A missing file has none, because CRIU does not write empty ones."""
    if not image.exists():
        return
    with image.open("rb") as file:
        file.seek(_header_bytes(image))
        while prefix := file.read(_LENGTH.size):
            yield decode(file.read(_LENGTH.unpack(prefix)[0]))


def rewrite(image: Path, messages: list[CriuMessage]) -> None:
    with image.open("r+b") as file:
        file.seek(_header_bytes(image))
        file.writelines(_LENGTH.pack(len(encoded)) + encoded for encoded in map(encode, messages))
        file.truncate()


def create(image: Path, magic: int, messages: list[CriuMessage]) -> None:
    """`magic` is the number that stands for the kind of image."""
    image.write_bytes(struct.pack("<II", _COMMON_MAGIC, magic))
    rewrite(image, messages)


def number(message: CriuMessage, field: int) -> int:
    """Return an integer field, or 0 if it is missing."""
    return value if isinstance(value := message.get(field, [0])[0], int) else 0


def data(message: CriuMessage, field: int) -> bytes:
    """Return a string or nested message as bytes, which are empty if the field is missing."""
    return value if isinstance(value := message.get(field, [b""])[0], bytes) else b""


def decode(content: bytes) -> CriuMessage:
    message: CriuMessage = {}
    offset = 0
    while offset < len(content):
        key, offset = _read_varint(content, offset)
        value, offset = _read_varint(content, offset)
        if key & 7 == _VARINT:
            message.setdefault(key >> 3, []).append(value)
        elif key & 7 == _BYTES:
            message.setdefault(key >> 3, []).append(content[offset : offset + value])
            offset += value
        else:
            raise ValueError(f"a field has the wire type {key & 7}")
    return message


def encode(message: CriuMessage) -> bytes:
    parts = []
    for field, values in message.items():
        for value in values:
            if isinstance(value, int):
                parts += [_varint(field << 3 | _VARINT), _varint(value)]
            else:
                parts += [_varint(field << 3 | _BYTES), _varint(len(value)), value]
    return b"".join(parts)


def _header_bytes(image: Path) -> int:
    return 4 if image.name == "inventory.img" else 8


def _read_varint(content: bytes, offset: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = content[offset]
        value, shift, offset = value | (byte & 0x7F) << shift, shift + 7, offset + 1
        if byte < 0x80:
            return value, offset


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
