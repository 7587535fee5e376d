"""Follows /items at the address in argv[1] with each popular Python client, as its README shows.

Every event's data is parsed as JSON. Prints `<<CLIENT VALUE>>` for each, and for any unexpected exception.
"""

import asyncio
import json
import logging
import runpy
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from importlib.metadata import distribution

import aiohttp
import httpx
import requests
import sseclient
import websocket
from aiohttp_sse_client import client as sse_client  # type: ignore[import-untyped]
from httpx_sse import connect_sse
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException
from websockets.typing import Subprotocol

SSE_URL = f"http://{sys.argv[1]}/items"
WEBSOCKET_URL = f"ws://{sys.argv[1]}/items/?envelope&after="
# For the clients that expose no id before the first item.
BACKLOG_URL = f"{SSE_URL}?from=backlog"
NETWORK_ERRORS = (
    OSError,
    aiohttp.ClientError,
    httpx.HTTPError,
    websocket.WebSocketException,
    WebSocketException,
)


class Follower:
    """Reports what one client receives, and keeps its last id across connections."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.last_id = ""
        self.attempt_count = 0

    def report(self, value: object) -> None:
        sys.stdout.write(f"<<{self.name} {json.dumps(value)}>>\n")
        sys.stdout.flush()

    def get_headers(self) -> dict[str, str]:
        return {"Last-Event-ID": self.last_id} if self.last_id else {}

    def handle_envelope(self, text: str | bytes) -> None:
        message = json.loads(text)
        self.last_id = message.get("id", self.last_id)
        if message.get("notice") != "position":
            self.report(message.get("data", message))

    def follow(self, read: Callable[["Follower"], None]) -> None:
        while True:
            try:
                read(self)
            except NETWORK_ERRORS:
                pass
            except Exception as error:
                self.report(repr(error))
                raise
            self.attempt_count += 1
            time.sleep(0.2)


def read_requests(follower: Follower) -> None:
    with requests.get(SSE_URL, headers=follower.get_headers(), stream=True) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith(b"id: "):
                follower.last_id = line[4:].decode()
            elif line.startswith(b"data: "):
                follower.report(json.loads(line[6:]))


def read_sseclient_py(follower: Follower) -> None:
    headers = {"Accept": "text/event-stream", **follower.get_headers()}
    with requests.get(BACKLOG_URL, headers=headers, stream=True) as response:
        response.raise_for_status()
        for event in sseclient.SSEClient(response).events():
            if event.id is not None:
                follower.last_id = event.id
            follower.report(json.loads(event.data))


def read_sseclient(follower: Follower) -> None:
    # Its module has the same name as the package of sseclient-py, which hides it.
    module = runpy.run_path(str(distribution("sseclient").locate_file("sseclient.py")))
    # It reads the socket until it closes, which a keep-alive proxy would delay.
    messages = module["SSEClient"](
        BACKLOG_URL, follower.last_id, retry=200, headers={"Connection": "close"}
    )
    for message in messages:
        follower.last_id = message.id or follower.last_id
        follower.report(json.loads(message.data))


def read_httpx_sse(follower: Follower) -> None:
    headers = follower.get_headers()
    with (
        httpx.Client() as client,
        connect_sse(client, "GET", BACKLOG_URL, headers=headers) as event_source,
    ):
        for event in event_source.iter_sse():
            follower.last_id = event.id
            follower.report(event.json())


def read_aiohttp_sse_client(follower: Follower) -> None:
    # It reconnects by itself, unless a proxy's chunked body is truncated.
    async def read() -> None:
        async with sse_client.EventSource(
            BACKLOG_URL if follower.attempt_count > 0 else SSE_URL,
            reconnection_time=timedelta(milliseconds=200),
            headers=follower.get_headers(),
        ) as event_source:
            async for event in event_source:
                follower.last_id = event.last_event_id or follower.last_id
                follower.report(json.loads(event.data))

    asyncio.run(read())


def read_websockets(follower: Follower) -> None:
    async def read() -> None:
        url = WEBSOCKET_URL + follower.last_id
        async with connect(url, subprotocols=[Subprotocol("json")]) as socket:
            async for message in socket:
                follower.handle_envelope(message)

    asyncio.run(read())


def read_websocket_client(follower: Follower) -> None:
    websocket.WebSocketApp(
        WEBSOCKET_URL + follower.last_id,
        subprotocols=["json"],
        on_message=lambda _, message: follower.handle_envelope(message),
    ).run_forever()


# The clients log each failed attempt.
logging.disable()

READERS = {
    "requests": read_requests,
    "sseclient-py": read_sseclient_py,
    "sseclient": read_sseclient,
    "httpx-sse": read_httpx_sse,
    "aiohttp-sse-client": read_aiohttp_sse_client,
    "websockets": read_websockets,
    "websocket-client": read_websocket_client,
}
threads = [
    threading.Thread(target=Follower(name).follow, args=(read,))
    for name, read in READERS.items()
]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
