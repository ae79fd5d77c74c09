"""Verifies the OpenPGP cleartext signature (RFC 4880) on a Debian release file, on hosts that have no `gpgv`.

Only what Debian's archive uses is supported: version 4 RSA keys, with SHA-256 or SHA-512. As with `gpgv`, every key in
the keyring is trusted.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey, RSAPublicNumbers

_SIGNATURE_TAG, _KEY_TAGS = 2, (6, 14)
_VERSION, _TEXT_SIGNATURE, _RSA = 4, 1, 1
_HASHES = {8: hashes.SHA256(), 10: hashes.SHA512()}
_ARMOR = re.compile(rb"-----BEGIN PGP [A-Z ]+-----\n(?:.+\n)*\n([A-Za-z0-9+/=\n]+?)\n(?:=.{4}\n)?-----END PGP ")
_CLEARTEXT = re.compile(
    rb"-----BEGIN PGP SIGNED MESSAGE-----\n(?:Hash: [^\n]*\n)*\n(.*?)\n(-----BEGIN PGP SIGNATURE-----\n.*)", re.DOTALL
)


def public_keys(keyring: bytes) -> list[RSAPublicKey]:
    """Return the RSA keys and subkeys of a binary or armored keyring. Raise `ValueError` if it has none."""
    keys = []
    for tag, body in _packets(_without_armor(keyring) or keyring):
        if tag in _KEY_TAGS and len(body) > 6 and (body[0], body[5]) == (_VERSION, _RSA):
            modulus, rest = _split_integer(body[6:])
            keys.append(RSAPublicNumbers(_split_integer(rest)[0], modulus).public_key())
    if not keys:
        raise ValueError("it holds no RSA key")
    return keys


def verified_text(document: bytes, keys: Sequence[RSAPublicKey]) -> str:
    """Return only the part of the document that is signed. Raise `ValueError` unless one of the keys signed it."""
    if not (match := _CLEARTEXT.match(document.replace(b"\r\n", b"\n"))):
        raise ValueError("it is not signed")
    lines = [line.removeprefix(b"- ").rstrip(b" \t") for line in match[1].split(b"\n")]
    signatures = [body for tag, body in _packets(_without_armor(match[2])) if tag == _SIGNATURE_TAG]
    if not any(_is_valid(signature, b"\r\n".join(lines), key) for signature in signatures for key in keys):
        raise ValueError("it has no valid signature by a trusted key")
    return b"\n".join(lines).decode()


def _is_valid(signature: bytes, text: bytes, key: RSAPublicKey) -> bool:
    if len(signature) < 6 or tuple(signature[:3]) != (_VERSION, _TEXT_SIGNATURE, _RSA) or signature[3] not in _HASHES:
        return False
    hashed_end = 6 + int.from_bytes(signature[4:6])
    unhashed_end = hashed_end + 2 + int.from_bytes(signature[hashed_end : hashed_end + 2])
    value, _ = _split_integer(signature[unhashed_end + 2 :])  # Two bytes of the digest come before the value.
    signed = text + signature[:hashed_end] + bytes([_VERSION, 0xFF]) + hashed_end.to_bytes(4)
    with suppress(InvalidSignature, OverflowError):  # The value overflows if a longer key made it.
        key.verify(value.to_bytes((key.key_size + 7) // 8), signed, PKCS1v15(), _HASHES[signature[3]])
        return True
    return False


def _without_armor(text: bytes) -> bytes:
    return b"".join(map(base64.b64decode, _ARMOR.findall(text.replace(b"\r\n", b"\n"))))


def _packets(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each packet's tag and body."""
    while data:
        if len(data) < 3 or not data[0] & 0x80:
            raise ValueError("it is not in OpenPGP's format")
        if not data[0] & 0x40:  # In the old format, the first byte also says how many bytes the length takes.
            tag, start = data[0] >> 2 & 0x0F, 1 + 2 ** (data[0] & 3)
            length = int.from_bytes(data[1:start])
        elif data[1] < 192:
            tag, start, length = data[0] & 0x3F, 2, data[1]
        elif data[1] < 224:
            tag, start, length = data[0] & 0x3F, 3, (data[1] - 192 << 8) + data[2] + 192
        else:
            tag, start, length = data[0] & 0x3F, 6, int.from_bytes(data[2:6])
        yield tag, data[start : start + length]
        data = data[start + length :]


def _split_integer(data: bytes) -> tuple[int, bytes]:
    """Return the multiprecision integer that `data` starts with, and the bytes after it."""
    end = 2 + (int.from_bytes(data[:2]) + 7) // 8
    return int.from_bytes(data[2:end]), data[end:]
