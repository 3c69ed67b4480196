"""An agent: ask a model, call its tools at once, and let a person approve. It needs httpx.

    durable run docs/examples/agent.py --name trip
    durable callback succeed trip approve --result yes
    durable resume trip

Answer `cancel` instead, or let three days pass with `durable advance trip 3d`. Kill it at any
point, and no stored call is made again. A small server on loopback stands in for the model and
the tools, unless the input gives a "url".
"""

import asyncio
import json
import threading
from datetime import timedelta
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

import durable_parallel as dp
from durable_core import StepInfo
from durable_runtime import durable

MOST_ROUNDS = 10
NEEDS_APPROVAL = {"book"}

client = httpx.AsyncClient(trust_env=False)  # one for every step and invocation


@durable
async def handler(event: dict, ctx: dp.AsyncContext) -> dict:
    post = partial(call, event.get("url"))
    cancel = await ctx.create_callback(name="cancel")  # raced in every round that asks
    messages = [{"role": "user", "text": event.get("task", "Book me a dry weekend.")}]

    for turn in range(1, MOST_ROUNDS + 1):
        reply = await ctx.step(partial(post, "model", list(messages)), name=f"model {turn}")
        if not reply["calls"]:
            return {"status": "done", "answer": reply["text"]}

        if any(each["tool"] in NEEDS_APPROVAL for each in reply["calls"]):
            approve = await ctx.create_callback(name="approve")
            winner = await ctx.wait_any([approve, cancel], timeout=timedelta(days=3))
            if winner is None:
                return {"status": "expired"}
            if winner is cancel or await approve.result() != "yes":
                return {"status": "cancelled"}

        results = await asyncio.gather(
            *(
                ctx.step(partial(post, each["tool"], each["city"]), name=each["tool"], timeout=30)
                for each in reply["calls"]
            )
        )
        messages += [{"role": "tool", **each} for each in results]
    return {"status": "gave up"}


async def call(url: str | None, name: str, body: object, info: StepInfo) -> dict:
    # A crash can repeat a call whose result was not stored yet. The key lets a server notice.
    headers = {"Idempotency-Key": info.idempotency_key}
    response = await client.post(f"{url or stand_in()}/{name}", json=body, headers=headers)
    return response.raise_for_status().json()


def pretend(name: str, body) -> dict:
    """What the model and the tools answer."""
    if name == "weather":
        return {"city": body, "is_dry": body == "Seville"}
    if name == "book":
        return {"booked": body}
    if "booked" in body[-1]:
        return {"text": f"You are going to {body[-1]['booked']}.", "calls": []}
    if dry := [each["city"] for each in body if each.get("is_dry")]:
        return {"calls": [{"tool": "book", "city": dry[0]}]}
    return {"calls": [{"tool": "weather", "city": each} for each in ("Bergen", "Cork", "Seville")]}


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(pretend(self.path.strip("/"), body)).encode())

    def log_message(self, *ignored: object) -> None:
        pass


@cache
def stand_in() -> str:
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
