"""`onceward certificate`: check a certificate with no gateway, and see or rotate the keys."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from gateway.cli.operating import connected
from gateway.cli.terminal import FAILED, ConfigOption, JsonOption, fail, json_text, print_table
from gateway.operator import actions

app = typer.Typer(help="Verify certificates, and see or rotate their keys.", no_args_is_help=True)


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")


@app.command()
def verify(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The certificate.")],
    key: Annotated[
        str,
        typer.Option(metavar="PUBLIC_KEY", help="A file with a JWK set, a JWK or PEM, or the key itself in base64."),
    ],
    require_complete: Annotated[
        bool, typer.Option("--require-complete", help="Also fail unless it says complete.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Check a certificate's integrity, signer and expiry, and say its outcome. It needs no gateway."""
    from gateway.runs import envelopes

    is_file = os.path.exists(key)
    try:
        trusted = envelopes.public_keys(_contents(Path(key)) if is_file else key.encode(errors="replace"))
    except ValueError as error:
        fail(f"--key: {'' if is_file else 'there is no such file, and '}{error}")
    check = envelopes.verify(_contents(file), trusted)
    payload = check.payload or {}
    valid = check.integrity and check.signer and not check.expired()
    report = {
        "valid": valid,
        "integrity": check.integrity,
        "signer": {"trusted": check.signer, "key": payload.get("signer", {}).get("kid")},
        "expiry": {"expired": check.expired(), "expires": payload.get("expires")},
        **{name: payload.get(name) for name in ("run", "outcome", "complete", "outstanding")},
    }
    if json:
        print(json_text(report))
    else:
        print_table(_in_words(report))
    raise typer.Exit(0 if valid and (payload.get("complete") is True or not require_complete) else FAILED)


def _in_words(report: dict[str, Any]) -> list[tuple[str, str]]:
    if not report["integrity"]:
        unread = "not checked"
        failed = "FAILED: it has been changed, or is no certificate"
        return [("integrity", failed), ("signer", unread), ("expiry", unread), ("outcome", unread)]
    signer, expiry = report["signer"], report["expiry"]
    lasts = f"ok, until {expiry['expires']}" if expiry["expires"] else "ok, it does not expire"
    return [
        ("integrity", "ok"),
        (
            "signer",
            f"ok, key {signer['key']}" if signer["trusted"] else f"FAILED: the key {signer['key']} is not among yours",
        ),
        ("expiry", f"FAILED: it expired at {expiry['expires']}" if expiry["expired"] else lasts),
        ("outcome", f"{report['run']} is {report['outcome']}, with {len(report['outstanding'] or ())} outstanding"),
    ]


@app.command()
def keys(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Print the public keys as a JWK set, which is JSON."""
    with connected(config) as gateway:
        print(json_text(gateway.call("GET", "/v1/keys")))


@app.command()
def rotate(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Sign with a new key from now on. Earlier certificates still verify."""
    with connected(config) as gateway:
        found = gateway.take(actions.ROTATE_KEY)
    print(
        json_text(found) if json else f"Certificates are now signed with the key {json_text(found['keys'][0]['kid'])}."
    )
