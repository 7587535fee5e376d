"""Google's Python client, with no credentials, on the emulator in the first argument.

Each line of input, "ACTION RESOURCE COUNT SIZE", is answered with
"MESSAGES SECONDS CPU_SECONDS".
"""

import os
import queue
import sys
import time
from collections.abc import Callable
from typing import Any

from google.auth.credentials import AnonymousCredentials
from google.cloud import pubsub_v1  # type: ignore[import-untyped]

ANONYMOUS = AnonymousCredentials()  # type: ignore[no-untyped-call]


def stopwatch() -> Callable[[int], str]:
    wall, cpu = time.perf_counter(), time.process_time()
    return lambda n: f"{n} {time.perf_counter() - wall} {time.process_time() - cpu}"


def publish(topic: str, count: int, size: int) -> str:
    batch = pubsub_v1.types.BatchSettings(max_messages=1000, max_latency=0.1)
    client = pubsub_v1.PublisherClient(batch, credentials=ANONYMOUS)
    data = bytes(size)
    client.publish(topic, data).result()
    report = stopwatch()
    ids = [client.publish(topic, data) for _ in range(count)]
    client.stop()
    assert all(one.result() for one in ids)
    return report(count)


def stream(subscription: str, count: int, size: int) -> str:
    """Measured from the first message, so that opening the stream does not count."""
    sizes: queue.SimpleQueue[int] = queue.SimpleQueue()

    def handle(message: Any) -> None:
        message.ack()
        sizes.put(len(message.data))

    with pubsub_v1.SubscriberClient(credentials=ANONYMOUS) as client:
        subscriber = client.subscribe(subscription, handle)
        sizes.get()
        report = stopwatch()
        assert all(sizes.get() == size for _ in range(count - 1))
        result = report(count)
        subscriber.cancel()
        subscriber.result()
    return result


def pull(subscription: str, count: int, size: int) -> str:
    with pubsub_v1.SubscriberClient(credentials=ANONYMOUS) as client:
        client.get_subscription(subscription=subscription)
        report, left = stopwatch(), count
        while left > 0:
            reply = client.pull(subscription=subscription, max_messages=1000)
            received = list(reply.received_messages)
            assert all(len(one.message.data) == size for one in received)
            ack_ids = [one.ack_id for one in received]
            client.acknowledge(subscription=subscription, ack_ids=ack_ids)
            left -= len(received)
        return report(count)


if __name__ == "__main__":
    os.environ["PUBSUB_EMULATOR_HOST"] = sys.argv[1]
    for line in sys.stdin:
        action, resource, count, size = line.split()
        run = {"publish": publish, "stream": stream, "pull": pull}[action]
        print(run(resource, int(count), int(size)), flush=True)
