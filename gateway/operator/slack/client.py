"""Calls Slack's Web API, and says of a failure only what is safe to log."""

import re
from typing import Any

import aiohttp
from slack_sdk.errors import SlackApiError
from slack_sdk.web.async_client import AsyncWebClient
from slack_sdk.web.async_slack_response import AsyncSlackResponse
from yarl import URL

from gateway.background.webhooks import wait_asked
from gateway.config.team import Slack
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.times import SECOND

TIMEOUT_SECONDS = 10


class SlackFailed(Exception):
    """The text is Slack's error code, an HTTP status or the kind of fault."""

    def __init__(self, cause: str, wait: int | None = None) -> None:
        super().__init__(cause)
        self.wait = wait
        """How long Slack asked to be left alone, if it answered 429."""


async def call(slack: Slack, method: str, **arguments: Any) -> JsonObject:
    """Makes one attempt. Raises SlackFailed."""
    client = AsyncWebClient(slack.app.token, slack.app.api_url, TIMEOUT_SECONDS, retry_handlers=[])
    try:
        # Left to itself, the SDK takes a proxy from the environment and ignores NO_PROXY.
        proxy = slack.network.proxy_for(URL(slack.app.api_url))
        client.proxy = str(proxy) if proxy else None
        return as_object((await client.api_call(method, json=arguments)).data)
    except SlackApiError as error:
        raise _failure_in(error.response) from None
    except (aiohttp.ClientError, OSError, ValueError, AttributeError) as error:
        raise SlackFailed(type(error).__name__) from None


def _failure_in(response: object) -> SlackFailed:
    if not isinstance(response, AsyncSlackResponse):
        return SlackFailed("the answer is not JSON")
    if response.status_code == 429:
        return SlackFailed("ratelimited", wait_asked(response.headers.get("Retry-After")) or SECOND)
    code = str(as_object(response.data).get("error", ""))
    return SlackFailed(code if re.fullmatch(r"\w{1,60}", code) else f"HTTP {response.status_code}")
