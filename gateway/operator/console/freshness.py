"""Ties a form to what its page showed, so that one from an old tab, or one sent twice, decides nothing new."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from starlette.responses import Response

from gateway.db.sql import Transaction
from gateway.operator.api.routing import Problem
from gateway.operator.console.viewers import Action, Done, Page, Shown, Viewer

Standing = Callable[[Transaction, Viewer], object]
"""What a page's decisions rest on. Its `repr` must be the same on every replica."""


def tied(page: Page, standing: Standing, *actions: str) -> Page:
    """The page, with these actions refused once its standing has changed. Their forms use `ui.guard(seen)`."""

    async def digest(viewer: Viewer) -> str:
        found = await viewer.gateway.ledger.read(lambda tx: standing(tx, viewer))
        return hashlib.sha256(ascii(found).encode()).hexdigest()

    async def show(viewer: Viewer) -> Shown | Response:
        # Read first, so that the form never vouches for something newer than the page.
        seen, shown = await digest(viewer), await page.show(viewer)
        return replace(shown, facts={**shown.facts, "seen": seen}) if isinstance(shown, Shown) else shown

    async def act(action: Action, viewer: Viewer) -> Done | Shown | Response:
        if viewer.form.get("seen") != await digest(viewer):
            raise Problem(409, "this has changed since your page was loaded: look at it again before you decide")
        return await action(viewer)

    return Page(page.path, show, {**page.actions, **{name: partial(act, page.actions[name]) for name in actions}})
