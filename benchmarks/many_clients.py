"""What many consumers cost to start, with and without `aws=`: `python -m benchmarks.many_clients`.

Each case runs in a new process, against a loopback server that has only empty queues. The time
runs from making the App until it has started. The memory is the peak of the process.
"""

import os
import resource
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trio

from trioruntime import App
from trioruntime.aws import AwsClient
from trioruntime.sqs import Consumer, Message

CONSUMERS = 200
ROUNDS = 3
CASES = ("one shared client", "a client each")


class EmptyQueues(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        if self.headers["x-amz-target"].endswith("ReceiveMessage"):
            time.sleep(20)
            self.close_connection = True
            return
        body = b'{"Attributes": {"VisibilityTimeout": "30"}}'
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


async def handle(message: Message[str]) -> None:
    """The queues are empty, so this never runs."""


async def start(case: str) -> None:
    began = time.perf_counter()
    aws = AwsClient() if case == CASES[0] else None
    account = f"{os.environ['AWS_ENDPOINT_URL']}/123456789012"
    app = App(*(Consumer(f"{account}/q{n}", handle, aws=aws) for n in range(CONSUMERS)))
    async with trio.open_nursery() as nursery:
        await nursery.start(app.serve)
        seconds = time.perf_counter() - began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{CONSUMERS} consumers, {case}: {seconds:.2f} s, {peak:.0f} MiB", flush=True)
        os._exit(0)  # The stop would wait for the long polls, and it is not measured.


def main() -> None:
    with Server(("127.0.0.1", 0), EmptyQueues) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("AWS_") and "_PROXY" not in name.upper()
        } | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_REGION": "us-east-1",
        }
        for case in CASES * ROUNDS:
            command = [sys.executable, "-m", "benchmarks.many_clients", case]
            subprocess.run(command, env=environment, check=True)
        server.shutdown()


if __name__ == "__main__":
    if sys.argv[1:]:
        trio.run(start, sys.argv[1])
    else:
        main()
