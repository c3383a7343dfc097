"""Where Slack joins a gateway. The rest of this package, and slack_sdk, load only once `slack` is configured."""

import asyncio
import contextlib

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gateway.background.webhooks import POLL_SECONDS
from gateway.db.database import LedgerUnavailable
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import logs


async def keep_posting(gateway: Gateway) -> None:
    while gateway.config.slack is None:
        await asyncio.sleep(POLL_SECONDS)
    from gateway.operator.slack.posting import Poster

    poster = Poster(gateway)
    while True:
        await asyncio.sleep(POLL_SECONDS)
        with logs.log_and_continue("slack_failed"), contextlib.suppress(LedgerUnavailable):
            await poster.catch_up()


async def answer(gateway: Gateway, request: Request) -> Response:
    from gateway.operator.api.routing import ApiError, as_api_error

    if (slack := gateway.config.slack) is None:
        return ApiError(404, "this gateway has no slack section").response()
    from gateway.operator.slack import clicks

    try:
        await clicks.receive(gateway, slack, request)
    except ClientDisconnect:
        return Response(status_code=400)
    except Exception as error:
        return as_api_error(error, clicks.ROUTE).response()
    return Response()
