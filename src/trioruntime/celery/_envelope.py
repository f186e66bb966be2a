"""Reads what kombu's SQS transport sends. There is no I/O here.

The body of the SQS message is a JSON envelope, usually in base64. The envelope's own `body` holds
the task's arguments. That is in base64 again, and it may be compressed.
"""

import base64
import bz2
import io
import lzma
import zlib
from collections.abc import Callable
from typing import Any

import kombu
from celery.worker.strategy import hybrid_to_proto2, proto1_to_proto2  # type: ignore[attr-defined]
from kombu import compression, serialization
from kombu.utils import json

JSON = "application/json"

MAX_DECOMPRESSED_BYTES = 64 * 2**20


def _from_zstd(data: bytes, limit: int) -> bytes:
    # Each of the libraries that kombu may have chosen has this function.
    with vars(compression)["zstd"].open(io.BytesIO(data), "rb") as file:
        return bytes(file.read(limit))


def _from_brotli(data: bytes, limit: int) -> bytes:
    # The limit needs brotli 1.2. The result may pass it, by up to as much again.
    decompressor = vars(compression)["brotli"].Decompressor()
    return bytes(decompressor.process(data, output_buffer_limit=limit))


# kombu's functions take no limit. Only a format that the app has registered is left to kombu.
DECOMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "application/x-gzip": lambda data, limit: zlib.decompressobj().decompress(data, limit),
    "application/x-bz2": lambda data, limit: bz2.BZ2Decompressor().decompress(data, limit),
    "application/x-lzma": lambda data, limit: lzma.LZMADecompressor().decompress(data, limit),
    "application/x-brotli": _from_brotli,
    "application/zstd": _from_zstd,
}


class Unreadable(Exception):
    """A message is no task that can be read here. The text holds none of its arguments."""


def read_task(text: str) -> tuple[kombu.Message, dict[str, Any], tuple[Any, Any, Any]]:
    """Return kombu's message, and the task's headers and body as protocol 2 has them.

    Raises:
        Unreadable: It is not a task, or it is not in JSON.
    """
    problem = "it is not an envelope of kombu's"
    try:
        envelope = json.loads(text if text.lstrip()[:1] == "{" else base64.b64decode(text))
        properties, content_type = envelope["properties"], envelope["content-type"]
        if content_type != JSON:
            raise Unreadable(
                f"its content type is {content_type!r:.80}, and CeleryTasks loads only JSON, never "
                "pickle; send the task with serializer='json'"
            )
        message = kombu.Message(
            content_type=JSON,
            properties=properties,
            delivery_info=properties.get("delivery_info"),
        )
        headers = envelope.get("headers") or {}
        message.headers.update(headers)
        problem = "its body cannot be decoded"
        data = envelope["body"]
        if properties.get("body_encoding") == "base64":
            data = base64.b64decode(data)
        if method := headers.get("compression"):
            problem = f"its body cannot be decoded from {method!r:.80}"
            data = _decompress(data, method)
        body = serialization.loads(data, JSON, "utf-8", accept=[JSON])
        problem = "it lacks a task's name, ID or arguments"
        if isinstance(body, dict):
            convert = hybrid_to_proto2 if "task" in headers else proto1_to_proto2
            body, headers, _, _ = convert(message, body)
        match headers, body:
            case {"task": str(), "id": str()}, [list() | tuple(), dict(), dict() | None]:
                return message, headers, (body[0], body[1], body[2])
    except Unreadable:
        raise
    except Exception as error:
        # Decoders that the user has registered with kombu can raise anything, and quote anything.
        problem += f" ({type(error).__name__})"
    raise Unreadable(f"the message is not a Celery task: {problem}")


def _decompress(data: bytes, method: str) -> bytes:
    # kombu also takes short names, such as "gzip".
    method = compression.get_encoder(method)[1]  # type: ignore[index]
    if method not in DECOMPRESSORS:
        return bytes(compression.decompress(data, method))
    plain = DECOMPRESSORS[method](data, MAX_DECOMPRESSED_BYTES + 1)
    if len(plain) > MAX_DECOMPRESSED_BYTES:
        raise Unreadable(f"the task is over {MAX_DECOMPRESSED_BYTES:,} bytes once decompressed")
    return plain
