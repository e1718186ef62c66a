"""A support service for two tenants. Start it with `python examples/support_service/app.py`, and see README.md."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import getenv
from typing import Annotated, Any

import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import RedirectResponse
from support import deps_for, memory_of, nightly, notify, ticket

from perdure import AsyncRuntime
from perdure.server import Caller, create_app

TIME_ZONES = {"acme": "America/New_York", "globex": "Europe/Paris"}
CUSTOMERS = {"ada": {"tenant": "acme", "user": "ada"}, "remy": {"tenant": "globex", "user": "remy"}}
STAFF = {
    "lee": Caller("lee", role="approver", labels={"tenant": "acme"}),
    "kim": Caller("kim", role="approver", labels={"tenant": "globex"}),
    "root": Caller("root", role="admin"),
}

rt = AsyncRuntime(
    ".perdure/support", [ticket, nightly], database=getenv("DATABASE_URL"), deps_for=deps_for, notify=notify
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with rt:
        for tenant, tz in TIME_ZONES.items():
            await rt.schedule(f"nightly for {tenant}", nightly, {}, cron="30 2 * * *", tz=tz, labels={"tenant": tenant})
        worker = asyncio.create_task(rt.work(per={"tenant": 4}))
        yield
    await worker


def signed_in(request: Request) -> str:
    """Stands in for your sign-in. It believes whatever name the cookie has."""
    return request.cookies.get("user", "")


def customer(request: Request) -> dict[str, str]:
    """The labels of the customer who is signed in."""
    if labels := CUSTOMERS.get(signed_in(request)):
        return labels
    raise HTTPException(401, "Sign in as a customer.")


Customer = Annotated[dict[str, str], Depends(customer)]

app = FastAPI(lifespan=lifespan)
app.mount("/staff", create_app(rt, authenticate=lambda request: STAFF.get(signed_in(request))))


@app.get("/sign-in/{name}")
async def sign_in(name: str) -> RedirectResponse:
    response = RedirectResponse("/staff/" if name in STAFF else "/tickets")
    response.set_cookie("user", name)
    return response


@app.post("/tickets", status_code=202)
async def open_ticket(
    labels: Customer, message: Annotated[str, Body()], language: Annotated[str, Body()] = "English"
) -> Any:
    run = await rt.submit(ticket, {"message": message}, labels=labels, context={"language": language})
    return {"id": run.id}


@app.get("/tickets")
async def my_tickets(labels: Customer) -> Any:
    runs = await rt.runs(labels=labels, children=False, limit=20)
    return [{"id": run.id, "status": run.status, "ticket": run.state} for run in runs]


@app.delete("/me")
async def erase_me(labels: Customer) -> Any:
    return {"erased": await rt.erase(labels=labels, namespace=memory_of(**labels))}


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(getenv("PORT") or 8000))
