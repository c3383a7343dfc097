"""A notice as the body of a webhook: the gateway's own JSON, or a message for an incoming hook of Slack or Teams."""

from gateway.config.config import Topic
from gateway.config.team import WebhookFormat
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.text import inert, shortened
from gateway.times import format_time

HEADLINES = {
    Topic.UNKNOWN: "A write's outcome is unknown",
    Topic.SETTLED: "An unknown write was settled",
    Topic.CONTRADICTED: "A write was contradicted",
    Topic.DUPLICATED: "A write happened twice",
    Topic.APPROVAL_WAITING: "A call waits for approval",
    Topic.APPROVAL_DECIDED: "An approval was decided",
    Topic.OVERDUE: "A compensation is overdue",
    Topic.RUN_STOPPED: "A run was stopped",
    Topic.LOOP: "A run is in a loop",
    Topic.WRITES_STOPPED: "Writes were stopped",
}
_LINK = "Open in the console"
_LONGEST_VALUE = 300
_LONGEST_SECTION = 3000


def body_of(form: WebhookFormat, kind: str, at: int, facts: JsonObject, url: str) -> JsonObject:
    if form is WebhookFormat.STANDARD:
        return {"type": kind, "timestamp": format_time(at), "data": facts | {"url": url}}
    headline = HEADLINES[Topic(kind)]
    lines = [f"{name}: {_in_words(value)}" for name, value in facts.items() if name != "trace_id"]
    return (_for_slack if form is WebhookFormat.SLACK else _for_teams)(headline, lines, url)


def slack_heading(headline: str, url: str) -> JsonObject:
    """The only block that Slack parses. It holds the gateway's own words and link, and nothing of an agent's."""
    heading = f"*{headline}*  <{url.replace('&', '&amp;')}|{_LINK}>"
    text = heading if len(heading) <= _LONGEST_SECTION else f"*{headline}*"
    return {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}


def slack_literal(text: str, *, title: str = "", as_code: bool = False) -> JsonObject:
    """A block in which Slack reads no markup. Its apps still make links, so the text must be `inert`."""
    bold = {"type": "rich_text_section", "elements": [{"type": "text", "text": title, "style": {"bold": True}}]}
    kind = "rich_text_preformatted" if as_code else "rich_text_section"
    body = {"type": kind, "elements": [{"type": "text", "text": text}]}
    return {"type": "rich_text", "elements": [bold, body] if title else [body]}


def _in_words(value: Json) -> str:
    if isinstance(value, dict):
        value = [f"{name} {item}" for name, item in value.items()]
    text = inert(", ".join(map(str, value)) if isinstance(value, list) else str(value))
    return shortened(text, _LONGEST_VALUE)


def _for_slack(headline: str, lines: list[str], url: str) -> JsonObject:
    blocks = [slack_heading(headline, url), *([slack_literal("\n".join(lines))] if lines else [])]
    return {"text": headline, "blocks": blocks, "unfurl_links": False, "unfurl_media": False}


def _for_teams(headline: str, lines: list[str], url: str) -> JsonObject:
    # A TextBlock is read as Markdown, and a TextRun is not.
    literal = [
        {"type": "RichTextBlock", "spacing": "None", "inlines": [{"type": "TextRun", "text": it}]} for it in lines
    ]
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "TextBlock", "text": headline, "weight": "Bolder", "wrap": True}, *literal],
        "actions": [{"type": "Action.OpenUrl", "title": _LINK, "url": url}],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
    return {"type": "message", "attachments": [attachment]}
