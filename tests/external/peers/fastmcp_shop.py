"""A shop on FastMCP."""

from datetime import date

from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from loopback import serve
from starlette.responses import JSONResponse

shop = FastMCP("shop")
charges = []


@shop.tool
def charge(amount: int, memo: str | None = None, due: date | None = None) -> str:
    charges.append(amount)
    if memo == "long":
        raise ToolError("Input validation error: memo too long")
    return f"charge {len(charges)}"


@shop.custom_route("/take", ["POST"])
async def take(request):
    taken, charges[:] = list(charges), []
    return JSONResponse(taken)


serve(shop.http_app())
