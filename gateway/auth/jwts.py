"""Checks JWTs against the keys that their issuer publishes."""

import asyncio
import ssl
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import jwt

from gateway.bounded import BoundedDict
from gateway.config.config import Jwt
from gateway.telemetry import logs

# No HMAC: a published key must never be able to sign.
_ALGORITHMS = "RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 ES512 EdDSA".split()
_FRESH_SECONDS = 300
_REFETCH_SECONDS = 2
_FETCH_SECONDS = 5
_MAX_CACHED_TOKENS = 4096

ISSUER_FAULTS = (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, LookupError, TypeError, AttributeError)
"""What comes of an issuer that is down, or answers nonsense."""


class BadToken(Exception):
    """The message says why, and quotes nothing from the token."""


class IssuerUnavailable(Exception):
    pass


class AnotherIssuer(ValueError):
    """The metadata names another issuer than the one that was asked."""


class Verifier:
    def __init__(self, config: Jwt) -> None:
        self.config = config
        self._keys: list[dict[str, Any]] | None = None
        self._fetched_at = self._tried_at = float("-inf")
        self._fetching = asyncio.Lock()
        self._verified = BoundedDict[str, dict[str, Any]](_MAX_CACHED_TOKENS)

    async def claims(self, token: str) -> dict[str, Any]:
        """Raises BadToken or IssuerUnavailable."""
        # Keys that are merely old are used while one caller fetches the new ones.
        if time.monotonic() - self._fetched_at > _FRESH_SECONDS and not (self._keys and self._fetching.locked()):
            await self._refresh()
        claims = self._verified.get(token)
        if claims is None or float(claims["exp"]) <= time.time():
            claims = self._verified.put(token, await self._verify(token))
        return claims

    async def _verify(self, token: str) -> dict[str, Any]:
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in _ALGORITHMS:
                raise BadToken("it is not signed with a public-key algorithm")
            if not self._keys_for(header):
                await self._refresh()
            if self._keys is None:
                raise IssuerUnavailable
            for key in self._keys_for(header):
                if (claims := self._decode(token, key, header["alg"])) is not None:
                    return claims
        except jwt.PyJWTError as error:
            causes = {
                jwt.ExpiredSignatureError: "it has expired",
                jwt.ImmatureSignatureError: "it is not valid yet",
                jwt.InvalidAudienceError: "it is for another audience",
                jwt.InvalidIssuerError: "it is from another issuer",
                jwt.MissingRequiredClaimError: "it lacks one of the claims exp, iss and aud",
            }
            raise BadToken(causes.get(type(error), "it is malformed")) from None
        raise BadToken("none of the issuer's keys signed it")

    def _keys_for(self, header: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            key
            for key in self._keys or ()
            if header.get("kid") in (None, key.get("kid")) and key.get("alg") in (None, header["alg"])
        ]

    def _decode(self, token: str, key: dict[str, Any], algorithm: str) -> dict[str, Any] | None:
        try:
            return jwt.decode(
                token,
                jwt.PyJWK(key, algorithm),
                [algorithm],
                options={"require": ["exp", "iss", "aud"], "verify_iat": False},
                audience=self.config.audience,
                issuer=self.config.issuer,
            )
        except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError, ValueError, TypeError, OverflowError):
            return None

    async def _refresh(self) -> None:
        """Fetches the keys, but not so often that made-up key ids could flood the issuer. A failure keeps the old."""
        async with self._fetching:
            if time.monotonic() - self._tried_at < _REFETCH_SECONDS:
                return
            try:
                async with asyncio.timeout(_FETCH_SECONDS):
                    published = await self._fetch()
                self._keys = [key for key in published["keys"] if key.get("use", "sig") == "sig"]
                self._fetched_at = time.monotonic()
                self._verified.clear()
            except ISSUER_FAULTS as error:
                logs.warning("issuer_unavailable", issuer=self.config.issuer, cause=type(error).__name__)
            self._tried_at = time.monotonic()

    async def _fetch(self) -> Any:
        async with await new_client(self.config.ca) as http:
            url = self.config.jwks_url or str((await discover(http, self.config.issuer))["jwks_uri"])
            return (await http.get(url)).raise_for_status().json()


async def new_client(ca: Path | None) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(verify=await asyncio.to_thread(ssl.create_default_context, cafile=ca), trust_env=False)


async def discover(http: httpx2.AsyncClient, issuer: str) -> Any:
    """The issuer's metadata. Raises one of ISSUER_FAULTS."""
    url = urlsplit(issuer.rstrip("/"))
    response = await http.get(f"{url.geturl()}/.well-known/openid-configuration")
    if not response.is_success:
        response = await http.get(f"{url.scheme}://{url.netloc}/.well-known/oauth-authorization-server{url.path}")
    metadata = response.raise_for_status().json()
    if metadata["issuer"] != issuer:
        raise AnotherIssuer
    return metadata
