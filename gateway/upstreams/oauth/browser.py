"""Signs a person in through their browser, from a terminal."""

import asyncio
import contextlib
import sys
import threading
import webbrowser
from collections.abc import Callable

import httpx2
from mcp.client.oauth import authorize_in_browser
from yarl import URL

from gateway.upstreams.oauth.sign_in import SignIn

_WAIT_SECONDS = 600


async def sign_in_with_browser(sign_in: SignIn, principal: str, show_url: Callable[[str], object]) -> None:
    """The SDK listens on loopback for the browser's return. Raises OAuthError or LedgerUnavailable."""
    loop = asyncio.get_running_loop()

    async def open_url(start: str) -> None:
        # With a terminal's browser, or some values of BROWSER, this lasts until the browser is closed.
        threading.Thread(target=webbrowser.open, args=[start], daemon=True).start()
        if sys.stdin.isatty():
            loop.add_reader(sys.stdin, _take_pasted, URL(start))
            cleanup.callback(loop.remove_reader, sys.stdin)

    sign_in.steps.show_url = show_url
    challenge = await sign_in.last_challenge(principal)
    with contextlib.ExitStack() as cleanup:
        await authorize_in_browser(sign_in.of(principal), challenge, open_url=open_url, timeout=_WAIT_SECONDS)


def _take_pasted(listener: URL) -> None:
    """A browser on another machine cannot reach the listener, so its last address is passed on from here."""
    if not (line := sys.stdin.readline()):
        asyncio.get_running_loop().remove_reader(sys.stdin)
    elif line.strip():
        threading.Thread(target=_visit, args=[listener, line.strip()], daemon=True).start()


def _visit(listener: URL, pasted: str) -> None:
    with contextlib.suppress(ValueError, httpx2.HTTPError, httpx2.InvalidURL):
        if httpx2.get(f"{listener.origin()}{URL(pasted, encoded=True).raw_path_qs}", trust_env=False).is_success:
            return
    print("That is not the address at which this sign-in ends. Paste all of it.", file=sys.stderr)
