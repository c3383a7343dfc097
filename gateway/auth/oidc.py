"""The console as a client of an OpenID Connect provider: the code flow, with PKCE and a nonce."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import httpx2
import msgspec
from mcp.client.auth import PKCEParameters

from gateway.auth import jwts
from gateway.auth.authentication import Denied
from gateway.auth.people import Person, values_of
from gateway.config.config import Grant, Jwt
from gateway.config.team import Sso
from gateway.telemetry import logs

_SECONDS = 15


class _Metadata(msgspec.Struct):
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    scopes_supported: tuple[str, ...] = ()
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)


class _Tokens(msgspec.Struct):
    id_token: str
    access_token: str


async def authorization_url(sso: Sso, redirect_uri: str, state: str, nonce: str) -> tuple[str, str]:
    """Where to send the browser, and the PKCE verifier to keep until it returns. Raises Denied."""
    pkce = PKCEParameters.generate()
    async with _provider(sso) as (_, metadata):
        # Some providers give a claim only under a scope of its name, and others refuse a scope that they do not know.
        offered = (scope for scope in ("email", "profile", sso.roles_claim) if scope in metadata.scopes_supported)
        scopes = dict.fromkeys(["openid", *(sso.scope.split() if sso.scope else offered)])
        query = {"response_type": "code", "client_id": sso.client_id, "redirect_uri": redirect_uri}
        query |= {"scope": " ".join(scopes), "state": state, "nonce": nonce}
        query |= {"code_challenge": pkce.code_challenge, "code_challenge_method": "S256"}
        return str(httpx2.URL(metadata.authorization_endpoint).copy_merge_params(query)), pkce.code_verifier


async def person_for(sso: Sso, redirect_uri: str, code: str, verifier: str, nonce: str) -> Person:
    """Redeems the code that the browser came back with. Raises Denied."""
    form = {"grant_type": "authorization_code", "code": code, "redirect_uri": redirect_uri, "code_verifier": verifier}
    async with _provider(sso) as (http, metadata):
        tokens = await _redeem(sso, http, metadata, form)
        claims = await _claims_of(sso, metadata, tokens.id_token, nonce)
        # In the code flow, a provider may keep all but `sub` out of the ID token.
        if metadata.userinfo_endpoint and not (values_of(claims, sso.roles_claim) and _has_name(sso, claims)):
            bearer = {"authorization": f"Bearer {tokens.access_token}"}
            more = (await http.get(metadata.userinfo_endpoint, headers=bearer)).raise_for_status().json()
            if more["sub"] != claims.get("sub"):
                raise Denied(403, "the provider's userinfo is about someone else than its ID token")
            claims = more | claims
    try:
        return Person.from_claims(sso, claims)
    except ValueError as error:
        raise Denied(403, f"the provider's ID token was not accepted: {error}") from None


def _has_name(sso: Sso, claims: dict[str, Any]) -> bool:
    return (sso.principal_claim or "email") in claims


async def _redeem(sso: Sso, http: httpx2.AsyncClient, metadata: _Metadata, form: dict[str, str]) -> _Tokens:
    if "client_secret_basic" in metadata.token_endpoint_auth_methods_supported:
        basic = quote_plus(sso.client_id), quote_plus(sso.client_secret)
        response = await http.post(metadata.token_endpoint, data=form, auth=basic)
    else:
        client = {"client_id": sso.client_id, "client_secret": sso.client_secret}
        response = await http.post(metadata.token_endpoint, data=form | client)
    if response.is_client_error:
        raise Denied(403, "the provider did not take the code (try again, then check sso.client_id and client_secret)")
    return msgspec.json.decode(response.raise_for_status().content, type=_Tokens)


async def _claims_of(sso: Sso, metadata: _Metadata, id_token: str, nonce: str) -> dict[str, Any]:
    expected = Jwt(sso.issuer, sso.client_id, metadata.jwks_uri, _ca_of(sso), "sub", "", Grant())
    try:
        claims = await jwts.Verifier(expected).claims(id_token)
    except jwts.BadToken as error:
        raise Denied(403, f"the provider's ID token was not accepted: {error}") from None
    if claims.get("nonce") != nonce or claims.get("azp", sso.client_id) != sso.client_id:
        raise Denied(403, "the provider's ID token is for another sign-in")
    return claims


def _ca_of(sso: Sso) -> Path | None:
    return Path(sso.ca) if sso.ca else None


@contextlib.asynccontextmanager
async def _provider(sso: Sso) -> AsyncGenerator[tuple[httpx2.AsyncClient, _Metadata]]:
    """Turns whatever goes wrong with the provider into Denied, whose text quotes nothing that it sent."""
    try:
        async with asyncio.timeout(_SECONDS), await jwts.new_client(_ca_of(sso)) as http:
            yield http, msgspec.convert(await jwts.discover(http, sso.issuer), _Metadata)
    except (*jwts.ISSUER_FAULTS, jwts.IssuerUnavailable, msgspec.DecodeError) as error:
        logs.warning("issuer_unavailable", issuer=sso.issuer, cause=type(error).__name__)
        if isinstance(error, jwts.AnotherIssuer):
            raise Denied(503, "sso.issuer is not exactly the provider's issuer (look for a final slash)") from None
        raise Denied(503, "the provider under sso.issuer cannot be reached, or does not speak OpenID Connect") from None
