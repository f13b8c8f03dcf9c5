"""What the routes share: taking a request in, and waiting for its result."""

import asyncio
from dataclasses import dataclass

from starlette.requests import Request

from ..engine import Order
from ..queue import StoppedError, Ticket, UnavailableError
from ..service import Service
from ..worker import Result
from .errors import ApiError
from .fields import Kind, read_fields
from .metrics import Metrics
from .orders import Orders


@dataclass(frozen=True)
class Desk:
    service: Service
    orders: Orders
    metrics: Metrics

    async def take(self, request: Request, kind: type[Kind], needs_picture: bool = False) -> tuple[Kind, list[Order]]:
        try:
            fields, uploads = await read_fields(request, kind)
            if needs_picture and "image" not in uploads:
                raise ApiError("upload the picture to edit as `image`, in a multipart form", "image")
            orders = await asyncio.to_thread(self.orders.of, fields, uploads)
        finally:
            await request.close()
        loras = "".join(f" lora={x.name!r}" for x in fields.lora)
        request.state.remark = f"seed={orders[0].seed} n={len(orders)} cache={orders[0].cache}{loras}"
        return fields, orders

    def submit(self, orders: list[Order]) -> Ticket:
        return self.metrics.watch(self.service.submit(orders))


async def result_of(ticket: Ticket) -> Result:
    """Waits for the ticket's result. Cancelling the wait stops the request."""
    ended, loop = asyncio.Event(), asyncio.get_running_loop()
    ticket.result.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(ended.set))
    try:
        await ended.wait()
    except asyncio.CancelledError:
        ticket.stop()
        raise
    if not ticket.result.cancelled():
        return ticket.result.result()
    if ticket.is_stopped:
        raise StoppedError("the request was stopped")
    raise UnavailableError("the server stopped before this request's turn")
