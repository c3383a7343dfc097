"""Inflates a response that a server compressed unasked, a bounded piece at a time."""

import asyncio
import zlib

from gateway.upstreams.failures import MaybeSent
from gateway.upstreams.transport import Response

_PIECE = 256 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def inflated(response: Response) -> Response:
    for name, value in response.headers:
        if name == b"content-encoding" and value.lower() in (b"gzip", b"deflate"):
            return _Inflated(response)
    return response


class _Inflated:
    def __init__(self, compressed: Response) -> None:
        self.status, self.headers = compressed.status, compressed.headers
        self._compressed = compressed
        self._inflater: zlib._Decompress | None = None
        self._input = b""

    async def chunk(self) -> bytes:
        while True:
            # One small packet may hold a great many pieces.
            await asyncio.sleep(0)
            if piece := self._piece():
                return piece
            self._input = self._input or await self._compressed.chunk()
            if not self._input:
                return b""

    def _piece(self) -> bytes:
        if self._inflater is None:
            if not self._input:
                return b""
            # Some servers leave out zlib's header.
            wrapped = self._input[0] == 0x1F or self._input[0] & 0x0F == zlib.DEFLATED
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB if wrapped else -zlib.MAX_WBITS)
        try:
            piece = self._inflater.decompress(self._input, _PIECE)
        except zlib.error:
            raise MaybeSent("the server's answer was compressed, and could not be decompressed") from None
        if self._inflater.eof:
            self._input, self._inflater = self._inflater.unused_data, None
        else:
            self._input = self._inflater.unconsumed_tail
        return piece

    def close(self) -> None:
        self._compressed.close()
