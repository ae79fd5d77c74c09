"""Ids and seeds are hashes of what they identify, so they never depend on timing.

Stored datasets contain these hashes, so the way they are computed must not change.
"""

import hashlib
import json

_as_json = json.JSONEncoder(sort_keys=True).encode


def digest(*parts: object) -> str:
    """Hash JSON-serialisable values to a 128-bit id, in hexadecimal."""
    return hashlib.sha256(_as_json(parts).encode()).hexdigest()[:32]


def derive_seed(*parts: object) -> int:
    """Hash JSON-serialisable values to a seed. It has 31 bits, because every model server accepts that range."""
    return int(digest(*parts)[:8], 16) >> 1
