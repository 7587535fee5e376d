"""Google's own client, for the other side of google.rs.

Usage: google_client.py HOST PROJECT (publish TOPIC | receive COUNT)
Messages come on standard input, or go to standard output, as a JSON list.
"""

import json
import os
import queue
import sys
from typing import Any

from google.auth.credentials import AnonymousCredentials
from google.cloud import pubsub_v1  # type: ignore[import-untyped]

TEST_TIMEOUT = 60


def publish(topic: str, messages: list[dict[str, Any]], credentials: object) -> None:
    options = pubsub_v1.types.PublisherOptions(enable_message_ordering=True)
    client = pubsub_v1.PublisherClient(
        credentials=credentials, publisher_options=options
    )
    results = [
        client.publish(
            topic, bytes(one["data"]), one["ordering_key"], **one["attributes"]
        )
        for one in messages
    ]
    for result in results:
        result.result(TEST_TIMEOUT)


def receive(subscription: str, count: int, credentials: object) -> None:
    received: queue.Queue[dict[str, object]] = queue.Queue()

    def handle(message: Any) -> None:
        received.put(
            {
                "data": list(message.data),
                "attributes": dict(message.attributes),
                "ordering_key": message.ordering_key,
            }
        )
        message.ack()

    with pubsub_v1.SubscriberClient(credentials=credentials) as client:
        stream = client.subscribe(subscription, handle)
        json.dump(
            [received.get(timeout=TEST_TIMEOUT) for _ in range(count)], sys.stdout
        )
        stream.cancel()
        stream.result(TEST_TIMEOUT)


def main() -> None:
    host, project, action, argument = sys.argv[1:]
    if not host.startswith("127.0.0.1:"):
        sys.exit("this only talks to an emulator on loopback")
    os.environ["PUBSUB_EMULATOR_HOST"] = host
    anonymous = AnonymousCredentials()  # type: ignore[no-untyped-call]
    messages = json.load(sys.stdin)
    if action == "publish":
        publish(f"projects/{project}/topics/{argument}", messages, anonymous)
    else:
        receive(f"projects/{project}/subscriptions/sub", int(argument), anonymous)


if __name__ == "__main__":
    main()
