"""The keys that encrypt what the gateway stores."""

import hmac
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


class Keyring:
    """Encrypts with AES-256-GCM under the first key, and decrypts with any. With no key, data is stored as it is."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._keys = {_derive(secret.encode(), b"name")[:8].hex(): secret.encode() for secret in secrets}
        self.names = tuple(self._keys)

    def seal(self, data: bytes, place: str) -> tuple[str | None, bytes]:
        """Returns the key's name and the bytes to store, which `open` decrypts only when given the same `place`."""
        if not self.names:
            return None, data
        nonce = os.urandom(_NONCE_BYTES)
        return self.names[0], nonce + self._cipher(self.names[0], place).encrypt(nonce, data, None)

    def open(self, name: str | None, stored: bytes, place: str) -> bytes | None:
        """Returns None if the key is missing, or the bytes were changed."""
        if name is None:
            return stored
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher(name, place).decrypt(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:], None)
        except (KeyError, InvalidTag, ValueError):
            return None

    def _cipher(self, name: str, place: str) -> "AESGCM":
        # Only an encrypted ledger needs the library, which takes 7 MB.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        # A key for each payload, so that random nonces stay safe however many a ledger holds.
        return AESGCM(_derive(self._keys[name], f"payload/{place}".encode()))


def _derive(secret: bytes, purpose: bytes) -> bytes:
    return hmac.digest(secret, b"onceward/" + purpose, "sha256")
