"""Answers that break the specification, and that an official client takes."""

from aiohttp import web

LOOSE = {
    "created": lambda seen, result: seen.result(result, status=201),
    "in_an_array": lambda seen, result: web.json_response([seen.message(result)]),
    "id_as_text": lambda seen, result: web.json_response(seen.message(result) | {"id": str(seen.id)}),
}


async def test_write_with_such_an_answer_has_succeeded(gateways, upstream):
    agent = await gateways.start(upstream="default: once")

    async def answer(seen):
        return LOOSE[seen.tool](seen, seen.commit())

    for tool in LOOSE:
        upstream.always(tool, answer)
        first = await agent.call(tool, request_id=7)
        assert (tool, first.status, first.state, first.message["id"]) == (tool, 200, "succeeded", 7)
        assert ((await agent.call(tool)).verdict, upstream.count(tool)) == ("replayed", 1)
