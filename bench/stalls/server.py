"""An MCP server that answers with the shape that a call names, and parses nothing. With no socket it speaks stdio."""

import re
import socket
import sys

from aiohttp import web

from bench.stalls.shapes import SHAPES


def answer(request: bytes) -> bytes | None:
    request_id = re.search(rb'"id": ?(\d+|"[^"]*")', request[:200])
    if request_id is None:
        return None
    result = b'{"content":[],"tools":[]}'
    if wanted := re.search(rb'"answer": ?"(\w+) (\d+)"', request[:1000]):
        value = SHAPES[wanted[1].decode()](int(wanted[2]))
        is_text = value.startswith(b'"')
        if b'"as_error"' in request[:1000]:
            error = (b'{"code":1,"message":%b}' if is_text else b'{"code":1,"message":"no","data":{"v":%b}}') % value
            return b'{"jsonrpc":"2.0","id":%b,"error":%b}' % (request_id[1], error)
        result = (
            b'{"content":[{"type":"text","text":%b}]}' if is_text else b'{"content":[],"structuredContent":{"v":%b}}'
        )
        result %= value
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (request_id[1], result)


async def _handle(request: web.Request) -> web.Response:
    body = answer(await request.read())
    if body and request.path == "/sse":
        return web.Response(body=b"data: %b\n\n" % body, content_type="text/event-stream")
    return web.Response(body=body, status=200 if body else 202, content_type="application/json")


def main() -> None:
    if len(sys.argv) > 1:
        app = web.Application(client_max_size=1 << 30)
        app.router.add_post("/{path}", _handle)
        web.run_app(app, sock=socket.socket(fileno=int(sys.argv[1])), print=None, access_log=None)
        return
    for line in sys.stdin.buffer:
        if body := answer(line):
            sys.stdout.buffer.write(body + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
