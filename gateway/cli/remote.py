"""How operator commands find a running gateway, and call its routes."""

import os
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import httpx2

from gateway.cli.operating import path_to
from gateway.cli.terminal import FAILED, WRONG_CALL, config_path, fail
from gateway.config.access import Access, read_access
from gateway.config.document import BadConfig
from gateway.config.fields import OPERATOR_TOKEN_VARIABLE
from gateway.connect import gateways
from gateway.operator.actions import OperatorAction
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, JsonObject, as_object

URL_VARIABLE = "ONCEWARD_URL"
# Settling a long run asks a probe for each of its writes.
_PATIENCE = httpx2.Timeout(30, read=1800)


class Declined(Exception):
    """The gateway answered with a problem."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.exit_status = WRONG_CALL if status in (400, 401, 403) else FAILED


def is_personal(given: Path | None) -> bool:
    """Whether a command is meant for the gateway that `install` set up."""
    path = config_path(given)
    is_elsewhere = given is None and bool(os.environ.get(URL_VARIABLE))
    return path is not None and not is_elsewhere and path.resolve() == gateways.personal_file().resolve()


def _started_by_connect(given: Path | None) -> gateways.Status | None:
    """The personal gateway runs only while it is used, so a command starts it."""
    if (path := config_path(given)) is None:
        return None
    try:
        return gateways.start(path) if is_personal(given) else gateways.find(path)
    except gateways.NoGateway as error:
        fail(error, FAILED)


class Remote:
    def __init__(self, given: Path | None) -> None:
        url, token = os.environ.get(URL_VARIABLE), os.environ.get(OPERATOR_TOKEN_VARIABLE, "").strip()
        cert = None
        if (given or not url) and (running := _started_by_connect(given)):
            url, token = running.url, running.token
        elif given or not (url and token):
            access = _access(given)
            token = token or access.token or _stored_token(access.token_file)
            if given or not url:
                url, cert = access.url, access.cert
        self.url = str(url).rstrip("/")
        trust = _trusting(cert) if cert else _usual_trust(self.url)
        self._http = httpx2.Client(
            headers={b"authorization": f"Bearer {token}".encode()}, timeout=_PATIENCE, trust_env=False, verify=trust
        )

    def take(
        self,
        action: OperatorAction[Any],
        subject: str = "",
        query: dict[str, str] | None = None,
        body: JsonObject | None = None,
    ) -> JsonObject:
        """Takes an action on the operation, run or group named `subject`. Raises Declined."""
        body = {**action.body, **(body or {})} or None
        return self.call(action.method, path_to(action.path, subject), query, body)

    def call(
        self, method: str, path: str, query: dict[str, str] | None = None, body: JsonObject | None = None
    ) -> JsonObject:
        """Raises Declined."""
        return self._json(self.fetch(method, path, query, body))

    def fetch(
        self, method: str, path: str, query: dict[str, str] | None = None, body: JsonObject | None = None
    ) -> bytes:
        """Raises Declined."""
        content, headers = (
            (None, {}) if body is None else (jsonvalue.encode(body), {"content-type": "application/json"})
        )
        try:
            response = self._http.request(method, self.url + path, params=query, content=content, headers=headers)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            self._unanswered(error)
        if not response.is_success:
            detail = self._json(response.content).get("detail")
            raise Declined(response.status_code, detail or f"the gateway answered HTTP {response.status_code}")
        return response.content

    def _json(self, content: bytes) -> JsonObject:
        try:
            return as_object(jsonvalue.decode(content, lenient=True))
        except BadJson as error:
            self._unanswered(error)

    def _unanswered(self, error: Exception) -> NoReturn:
        fail(
            f"no gateway answers at {self.url}: {type(error).__name__} (start it, or set -c or {URL_VARIABLE})", FAILED
        )

    def every(self, path: str, query: dict[str, str]) -> Iterator[JsonObject]:
        cursor: dict[str, str] | None = {}
        while cursor is not None:
            page = self.call("GET", path, {**query, **cursor, "limit": "1000"})
            yield from page["items"]
            cursor = {"cursor": page["next"]} if page["next"] else None


def _access(given: Path | None) -> Access:
    try:
        return read_access(config_path(given))
    except BadConfig as error:
        fail(error)


def _usual_trust(url: str) -> ssl.SSLContext:
    """The system's authorities take long to read, and plain HTTP needs none."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if url.startswith("http://") else ssl.create_default_context()


def _trusting(cert: Path) -> ssl.SSLContext:
    """Trusts only the gateway's own certificate, whose name may differ from the address that it listens on."""
    try:
        trust = ssl.create_default_context(cafile=cert)
    except OSError as error:
        fail(f"cannot read the certificate {cert}: {error.strerror}")
    trust.check_hostname = False
    trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return trust


def _stored_token(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError as error:
        fail(
            f"no operator's token: {OPERATOR_TOKEN_VARIABLE} is not set, and {file} cannot be read "
            f"({error.strerror}). Set the variable, or name the gateway's file with -c"
        )
