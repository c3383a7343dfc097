"""What the HTTP transport makes of the bytes that a real socket gives it, and when it uses a connection again."""

import asyncio
import contextlib
import gzip
import socket
import ssl
import tracemalloc
import zlib
from unittest import mock

import pytest
import uvloop

from gateway.config.config import HttpServer
from gateway.upstreams.http.transport import HttpTransport
from gateway.upstreams.network import USER_AGENT
from gateway.upstreams.transport import MaybeSent, NotSent
from tests.support.certificates import issue
from tests.support.client import until

OK = b"HTTP/1.1 200 OK\r\n"
FINE = OK + b"Content-Length: 4\r\n\r\nfine"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE = None


def sized(body, *headers):
    return OK + b"".join(header + b"\r\n" for header in headers) + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


class Server:
    """Answers each request with the next list of packets in its script, and then with FINE."""

    def __init__(self):
        self.script, self.requests, self.writers, self.ended = [], [], [], 0

    async def serve(self, reader, writer):
        self.writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while not writer.is_closing():
                self.requests.append(await reader.readuntil(b"{}"))
                for packet in self.script.pop(0) if self.script else [FINE]:
                    if packet is CLOSE:
                        writer.close()
                    else:
                        writer.write(packet)
                        await writer.drain()
                        await asyncio.sleep(0)
        self.ended += 1

    async def send(self, headers=None):
        return await self.transport.send("ann", "POST", headers or {}, b"{}")

    async def post(self, headers=None):
        response, body = await self.send(headers), b""
        while chunk := await response.chunk():
            body += chunk
        response.close()
        return body


@pytest.fixture
async def server(request):
    server = Server()
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0) as listener:
        server.host = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        config = HttpServer(f"http://{server.host}/caf%C3%A9?a=1", {}, None, None, getattr(request, "param", 60_000))
        server.transport = HttpTransport(config, 60_000)
        yield server
        await server.transport.aclose()
        await until(lambda: server.ended == len(server.writers))


LARGE = bytes(range(256)) * 8192
WHOLE = {
    "byte by byte": ([bytes([byte]) for byte in sized(b"body")], b"body", 1),
    "chunks and a trailer": ([CHUNKED, b"2\r\nbo\r\n2 \r\ndy\r\n", b"0\r\nx: y\r\n\r\n"], b"body", 1),
    "after interim responses": ([b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\n\r\n", FINE], b"fine", 1),
    "no content": ([b"HTTP/1.1 204 No Content\r\n\r\n"], b"", 1),
    "more than is buffered": ([sized(LARGE)], LARGE, 1),
    "gzip in two members": ([sized(gzip.compress(LARGE) * 2, b"Content-Encoding: GZIP")], LARGE * 2, 1),
    "gzip, then closed": ([sized(gzip.compress(LARGE), b"Content-Encoding: gzip"), CLOSE], LARGE, 2),
    "deflate": ([sized(zlib.compress(b"body"), b"Content-Encoding: deflate")], b"body", 1),
    "bare deflate": ([sized(zlib.compress(b"body", wbits=-15), b"Content-Encoding: deflate")], b"body", 1),
    "ended by closing": ([b"HTTP/1.0 200 OK\n\nbo", b"dy", CLOSE], b"body", 2),
    "about to close": ([sized(b"body", b"Connection: close")], b"body", 2),
    "turned away": ([b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n"], b"", 2),
    "followed by another": ([sized(b"body") + sized(b"forged")], b"body", 2),
}


@pytest.mark.parametrize("case", WHOLE)
async def test_response_is_read_whole_and_the_next_request_gets_its_own(server, case):
    packets, body, connections = WHOLE[case]
    server.script.append(packets)
    assert [await server.post(), await server.post()] == [body, b"fine"]
    assert (len(server.requests), len(server.writers)) == (2, connections)


BROKEN = {
    "silence": [CLOSE],
    "half a head": [OK, CLOSE],
    "only an interim response": [b"HTTP/1.1 100 Continue\r\n\r\n", CLOSE],
    "half a body": [FINE[:-1], CLOSE],
    "no last chunk": [CHUNKED, b"2\r\nbo\r\n", CLOSE],
    "not HTTP": [b"hello\r\n\r\n"],
    "two lengths": [sized(b"body", b"Content-Length: 1")],
    "another protocol": [b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n"],
    "an endless header": [OK + b"x: ", b"y" * 2**21],
    "an endless trailer": [CHUNKED + b"0\r\nx: ", b"y" * 2**21],
    "endless interim responses": [b"HTTP/1.1 100 Continue\r\n\r\n" * 2**16],
    "a bad chunk after a good one": [CHUNKED, b"2\r\nbo\r\n", b"", b"", b"", b"zz\r\n"],
    "bad gzip": [sized(b"\x1f not gzip at all", b"Content-Encoding: gzip")],
}


@pytest.mark.parametrize("case", BROKEN)
async def test_broken_response_on_a_used_connection_is_maybe_sent_and_is_not_asked_for_again(server, case):
    server.script += [[FINE], BROKEN[case]]
    await server.post()
    with pytest.raises(MaybeSent):
        await server.post()
    assert len(server.requests) == 2
    assert await server.post() == b"fine"


@pytest.mark.parametrize("method", ["GET", "DELETE"])
async def test_request_that_http_calls_safe_to_repeat_is_not_sent_again_either(server, method):
    server.script += [[FINE], [CLOSE]]
    await server.post()
    with pytest.raises(MaybeSent):
        await server.transport.send("ann", method, {}, b"{}")
    assert len(server.requests) == 2


async def test_what_arrived_before_a_break_is_still_read(server):
    server.script.append([CHUNKED + b"6\r\nanswer\r\n"])
    response = await server.send()
    server.writers[0].write_eof()
    await until(lambda: server.ended)
    assert await response.chunk() == b"answer"
    with pytest.raises(MaybeSent):
        await response.chunk()


async def test_compressed_body_is_inflated_only_as_it_is_read(server):
    server.script.append([sized(gzip.compress(bytes(2**20)) * 100, b"Content-Encoding: gzip")])
    tracemalloc.start()
    try:
        response, size = await server.send(), 0
        while chunk := await response.chunk():
            size += len(chunk)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (size, peak < 2**23) == (100 * 2**20, True)


@pytest.mark.parametrize("packets", [[], [FINE[:-2]]], ids=["before its head", "in its body"])
async def test_connection_of_an_abandoned_request_is_closed(server, packets):
    server.script.append(packets)
    abandoned = asyncio.create_task(server.send())
    await until(lambda: server.requests)
    if packets:
        (await abandoned).close()
    abandoned.cancel()
    await until(lambda: server.ended)
    assert await server.post() == b"fine"


@pytest.mark.parametrize("how", ["closes", "speaks"])
async def test_idle_connection_is_dropped_when_the_server(server, how):
    await server.post()
    server.writers[0].write_eof() if how == "closes" else server.writers[0].write(sized(b"forged"))
    await until(lambda: server.ended)
    assert (await server.post(), len(server.writers)) == (b"fine", 2)


@pytest.mark.parametrize("server", [20], indirect=True)
async def test_connection_is_closed_after_its_idle_timeout(server):
    await server.post()
    await until(lambda: server.ended)
    assert (await server.post(), len(server.writers)) == (b"fine", 2)


async def test_headers_can_neither_split_a_request_nor_move_its_end(server):
    for value in ("a\r\nb: c", "a\nb", "a\rb", "a\0"):
        with pytest.raises(NotSent, match="line break"):
            await server.post({"x": value})
    await server.post({"content-length": "0", "transfer-encoding": "chunked", "x": "é"})
    expected = f"POST /caf%C3%A9?a=1 HTTP/1.1\r\nHost: {server.host}\r\nx: é\r\nuser-agent: {USER_AGENT}\r\n"
    expected += "Content-Length: 2\r\n\r\n{}"
    assert server.requests == [expected.encode()]


async def test_burst_of_connections_looks_the_host_up_once_and_a_failure_is_not_kept(server, monkeypatch):
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(*server.host.split(":"), type=socket.SOCK_STREAM)
    by_name = HttpServer(f"http://{server.host}".replace("127.0.0.1", "localhost"), {}, None, None, 60_000)
    server.transport = HttpTransport(by_name, 60_000)
    monkeypatch.setattr(loop, "getaddrinfo", lookup := mock.AsyncMock(side_effect=[socket.gaierror(), found]))

    with pytest.raises(NotSent, match="no connection"):
        await server.post()

    assert await asyncio.gather(*(server.post() for _ in range(5))) == [b"fine"] * 5
    assert (lookup.call_count, len(server.writers) > 1) == (2, True)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("size", [600_000, 900_000, 2_000_000])
def test_large_answer_over_tls_is_whole_though_the_server_closed_before_it_was_read(tmp_path, size, compressed):
    ca, *pair = issue(tmp_path)
    context, body = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), LARGE[:size]
    context.load_cert_chain(*pair)

    def serve(listener):
        with context.wrap_socket(listener.accept()[0], server_side=True) as client:
            client.recv(4096)
            client.sendall(sized(gzip.compress(body), b"Content-Encoding: gzip") if compressed else sized(body))

    async def read_late(listener):
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        serving, received = asyncio.create_task(asyncio.to_thread(serve, listener)), b""
        async with contextlib.aclosing(HttpTransport(HttpServer(url, {}, None, ca, 4000), 60_000)) as transport:
            response = await transport.send("ann", "POST", {}, b"{}")
            # With small socket buffers, the server cannot finish first.
            await asyncio.wait([serving], timeout=1)
            await asyncio.sleep(0.05)
            while chunk := await response.chunk():
                received += chunk
        await serving
        return received

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert len(uvloop.run(read_late(listener))) == len(body)
