"""The routes for the keys that sign certificates."""

from gateway.operator.api.routing import ApiRequest, Route
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import envelopes, signing_keys
from gateway.telemetry import logs


async def list_keys(asked: ApiRequest) -> JsonObject:
    """The public keys, as a JWK set. The first is the one that signs now."""
    ledger = asked.gateway.ledger
    if not (keys := await ledger.read(signing_keys.public)):
        await ledger.write(signing_keys.current, [signing_keys.LOCK])
        keys = await ledger.read(signing_keys.public)
    return {"keys": [envelopes.jwk(key) for key in keys]}


async def rotate_key(asked: ApiRequest) -> JsonObject:
    """Signs with a new key from now on, on every replica. Earlier certificates still verify."""
    await asked.gateway.ledger.write(lambda tx: signing_keys.rotate(tx, asked.principal.name), [signing_keys.LOCK])
    logs.info("key_rotated", operator=asked.principal.name)
    return await list_keys(asked)


ROUTES = [Route("GET", "/v1/keys", list_keys, public=True), Route("POST", "/v1/keys/rotate", rotate_key)]
