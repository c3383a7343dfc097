"""Signs a certificate as a DSSE envelope with Ed25519, and checks one with nothing but a public key."""

import base64
import binascii
import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject, as_object

PAYLOAD_TYPE = "application/vnd.onceward.certificate+json"
FORMAT = 1

_MALFORMED = (ValueError, TypeError, KeyError, binascii.Error, InvalidSignature)


@dataclass(frozen=True, slots=True)
class EnvelopeCheck:
    integrity: bool
    """The envelope is unchanged since the key that it names signed it. If not, nothing in it is believed."""
    signer: bool = False
    """That key is one of those given."""
    payload: JsonObject | None = None

    def expired(self, now: datetime | None = None) -> bool:
        expires = self.payload and self.payload.get("expires")
        return bool(expires) and datetime.fromisoformat(str(expires)) <= (now or datetime.now(UTC))


def _url_safe(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def jwk(public: bytes) -> JsonObject:
    """The public key as a JWK, whose `kid` is the thumbprint of RFC 7638."""
    members = {"crv": "Ed25519", "kty": "OKP", "x": _url_safe(public)}
    thumbprint = hashlib.sha256(json.dumps(members, separators=(",", ":")).encode()).digest()
    return members | {"kid": _url_safe(thumbprint), "alg": "EdDSA", "use": "sig"}


def _signed_bytes(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def seal(statement: JsonObject, private: bytes) -> JsonObject:
    key = Ed25519PrivateKey.from_private_bytes(private)
    signer = jwk(key.public_key().public_bytes_raw())
    payload = jsonvalue.encode({"format": FORMAT, **statement, "signer": signer})
    signature = {"keyid": signer["kid"], "sig": base64.b64encode(key.sign(_signed_bytes(payload))).decode()}
    return {"payloadType": PAYLOAD_TYPE, "payload": base64.b64encode(payload).decode(), "signatures": [signature]}


def _decoded(text: str) -> bytes:
    """Decodes base64 in either alphabet, as DSSE allows. Spare bits must be zero, so that data has one spelling."""
    data = base64.b64decode(text, altchars=b"-_", validate=True)
    if text not in (base64.b64encode(data).decode(), base64.urlsafe_b64encode(data).decode()):
        raise ValueError("not canonical")
    return data


def _public(x: str) -> bytes:
    return Ed25519PublicKey.from_public_bytes(_decoded(x.rstrip("=") + "=")).public_bytes_raw()


def verify(raw: bytes, trusted: Collection[bytes]) -> EnvelopeCheck:
    try:
        envelope = jsonvalue.decode(raw)
        data = _decoded(envelope["payload"])
        payload = jsonvalue.decode(data)
        public = _public(payload["signer"]["x"])
        # Others may have added their signatures.
        own = [signature for signature in envelope["signatures"] if signature["keyid"] == jwk(public)["kid"]]
        Ed25519PublicKey.from_public_bytes(public).verify(_decoded(own[0]["sig"]), _signed_bytes(data))
    except (*_MALFORMED, IndexError, AttributeError):
        return EnvelopeCheck(integrity=False)
    return (
        EnvelopeCheck(True, public in trusted, payload)
        if envelope.get("payloadType") == PAYLOAD_TYPE
        else EnvelopeCheck(False)
    )


def public_keys(raw: bytes) -> list[bytes]:
    """Reads public keys from a JWK set, one JWK, PEM, or base64. Raises ValueError."""
    text = raw.decode("utf-8-sig", errors="replace").strip()
    try:
        if text.startswith("-----"):
            key = load_pem_public_key(text.encode())
            keys = [key.public_bytes_raw()] if isinstance(key, Ed25519PublicKey) else []
        elif text.startswith("{"):
            given: Any = json.loads(text)
            keys = [
                _public(entry["x"]) for entry in given.get("keys", [given]) if as_object(entry).get("crv") == "Ed25519"
            ]
        else:
            keys = [_public(text)]
    except (*_MALFORMED, UnsupportedAlgorithm, AttributeError):
        keys = []
    if not keys:
        raise ValueError(
            "this holds no Ed25519 public key (give what `onceward certificate keys` prints, a JWK, or PEM)"
        )
    return keys
