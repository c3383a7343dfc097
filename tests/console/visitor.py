"""A browser without the browser: it keeps cookies, reads pages and posts their forms."""

import html
import re
from html.parser import HTMLParser

from gateway.links import Links
from tests.support.client import OPERATOR_TOKEN

LINKS = Links()


class Seen(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        self.tags, self._texts = [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._texts).split())
        self.links = [it["href"] for it in self.all("a")]
        self.hidden = {it["name"]: it["value"] for it in self.all("input") if it.get("type") == "hidden"}
        self.actions = [it["value"] for it in self.all("button") if it.get("name") == "action"]
        found = re.search(r'<p class="banner \w+" role="status">(.*?)</p>', response.text, re.S)
        self.notice = found and html.unescape(found[1])
        posts = [it for it in self.all("form") if it.get("method") == "post" and it.get("class") != "who"]
        self.target = posts[0].get("action", response.url) if posts else response.url
        self.next = next((it["href"] for it in self.all("a") if it.get("rel") == "next"), None)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self._texts.append("" if tag in ("mark", "code", "a", "strong", "time") else " ")

    def handle_data(self, data):
        self._texts.append(data)


class Visitor:
    def __init__(self, client):
        self.http = client.http

    async def open(self, address, **headers):
        return Seen(await self.http.get(address, headers=headers, follow_redirects=True))

    async def submit(self, page, action=None, *, headers=None, **fields):
        form = page.hidden | {"action": action} | fields
        return Seen(await self.http.post(page.target, data=form, headers=headers, follow_redirects=True))

    async def confirm(self, page, action, **fields):
        return await self.submit(page, action, **{f"confirm_{action}": "on"}, **fields)

    async def sign_in(self, token=OPERATOR_TOKEN, address="/console"):
        self.http.cookies.clear()
        return await self.submit(await self.open(address), token=token)

    async def is_signed_in(self):
        return (await self.http.get("/console/runs")).status_code == 200


async def signed_in(client, token=OPERATOR_TOKEN):
    visitor = Visitor(client)
    assert "Sign out" in (await visitor.sign_in(token, "/console/runs")).text
    return visitor
