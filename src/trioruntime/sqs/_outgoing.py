"""From what a user sends to a batch entry, refusing whatever SQS would. No I/O happens here."""

import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from typing import Any, Self

import msgspec

from .._core.settings import is_number
from ._wire import MAX_ATTRIBUTES, MAX_BYTES, MAX_DELAY, Attribute, Entry

AttributeValue = str | bytes | int | float | Decimal

FORBIDDEN_CHARACTER = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
ATTRIBUTE_NAME = re.compile(r"(?!aws\.|amazon\.)(?=.{1,256}$)[\w-]+(\.[\w-]+)*", re.I | re.ASCII)
IDENTIFIER = re.compile(r"[!-~]{1,128}")

plain = str.__str__  # msgspec refuses a subclass of str, and would fail the whole batch for it.


class InvalidMessage(ValueError):
    """SQS would refuse this message, so it was not sent."""


@dataclass(slots=True)
class Outgoing:
    """A body for `Publisher.send_many`, with the options that `Publisher.send` takes."""

    body: object = field(repr=False)
    _: KW_ONLY
    attributes: Mapping[str, AttributeValue] | None = field(default=None, repr=False)
    group: str | None = None
    dedup_id: str | None = None
    delay: float | None = None


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What one queue accepts."""

    fifo: bool
    needs_dedup_id: bool = False
    max_bytes: int = MAX_BYTES

    @classmethod
    def of(cls, fifo: bool, attributes: Mapping[str, str]) -> Self:
        return cls(
            fifo=fifo,
            needs_dedup_id=fifo and attributes.get("ContentBasedDeduplication") == "false",
            max_bytes=int(attributes.get("MaximumMessageSize", MAX_BYTES)),
        )

    def entry(self, message: Outgoing, trace: Mapping[str, str] | None = None) -> tuple[Entry, int]:
        """Return the entry for *message*, and its size as SQS counts it.

        The attributes in *trace* are added if there is room, and if it has none of its own.
        """
        body = encode_body(message.body)
        entry: Entry = {"MessageBody": body}
        size = _text_size("the body", body)
        if message.attributes:
            entry["MessageAttributes"] = attributes = encode_attributes(message.attributes)
            size += attributes_size(attributes)
        if size > self.max_bytes:
            raise InvalidMessage(
                f"the message is {size:,} bytes with its attributes, and the queue allows "
                f"{self.max_bytes:,}; store the data elsewhere and send a reference"
            )
        if trace and "traceparent" not in (own := entry.get("MessageAttributes", {})):
            traced = encode_attributes(trace) | own
            traced_size = size - attributes_size(own) + attributes_size(traced)
            if len(traced) <= MAX_ATTRIBUTES and traced_size <= self.max_bytes:
                entry["MessageAttributes"], size = traced, traced_size
        self._check_options(message)
        if message.group is not None:
            entry["MessageGroupId"] = _identifier("group", message.group)
        if message.dedup_id is not None:
            entry["MessageDeduplicationId"] = _identifier("dedup_id", message.dedup_id)
        if message.delay is not None and not self.fifo:
            entry["DelaySeconds"] = math.ceil(message.delay)
        return entry, size

    def _check_options(self, message: Outgoing) -> None:
        delay = message.delay
        if delay is not None and not (is_number(delay) and 0 <= delay <= MAX_DELAY):
            raise InvalidMessage(f"delay must be 0 to {MAX_DELAY} seconds, got {delay!r}")
        if self.fifo and delay:
            raise InvalidMessage("a FIFO queue takes no delay per message; set it on the queue")
        if self.fifo and message.group is None:
            raise InvalidMessage("a FIFO queue needs a group for each message")
        if self.needs_dedup_id and message.dedup_id is None:
            raise InvalidMessage("this queue needs a dedup_id, or ContentBasedDeduplication")
        if not self.fifo and message.dedup_id is not None:
            raise InvalidMessage("only a FIFO queue takes a dedup_id")


def encode_body(body: object) -> str:
    """Return text as it is, bytes as UTF-8, and anything else as JSON."""
    if isinstance(body, str):
        return plain(body)
    try:
        return (body if isinstance(body, bytes | bytearray) else _encode_json(body)).decode()
    except UnicodeError:
        problem = "it is not valid UTF-8; encode binary data as base64"
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        problem = str(error)
    raise InvalidMessage(f"the body cannot be sent as text: {problem}")


def attributes_size(attributes: Mapping[str, Attribute]) -> int:
    return sum(
        len(name)
        + len(each.data_type)
        + len(each.binary_value or (each.string_value or "").encode())
        for name, each in attributes.items()
    )


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return value.model_dump(mode="json", by_alias=True)


_encode_json = msgspec.json.Encoder(enc_hook=_dump_model).encode


def _text_size(what: str, text: str) -> int:
    if not text:
        raise InvalidMessage(f"{what} is empty, which SQS doesn't allow")
    if len(text) > MAX_BYTES or (text.isascii() and text.isprintable()):
        return len(text)
    if found := FORBIDDEN_CHARACTER.search(text):
        where = f"U+{ord(found[0]):04X} at position {found.start()}"
        raise InvalidMessage(f"{what} holds {where}, a character that SQS doesn't allow")
    return len(text.encode())


def encode_attributes(values: Mapping[str, AttributeValue]) -> dict[str, Attribute]:
    if len(values) > MAX_ATTRIBUTES:
        raise InvalidMessage(f"SQS allows {MAX_ATTRIBUTES} attributes, got {len(values)}")
    checked = [(name, _attribute(name, value)) for name, value in values.items()]
    return {plain(name): attribute for name, attribute in checked}


def _attribute(name: str, value: AttributeValue) -> Attribute:
    if not (isinstance(name, str) and ATTRIBUTE_NAME.fullmatch(name)):
        raise InvalidMessage(
            "an attribute's name must be up to 256 letters, digits, '-', '_' and inner dots, not "
            f"beginning with 'AWS.' or 'Amazon.', got {name!r:.300}"
        )
    if isinstance(value, str):
        _text_size(f"the attribute {name!r}", value)
        return Attribute("String", string_value=plain(value))
    if isinstance(value, bytes) and value:
        return Attribute("Binary", binary_value=bytes(value))
    if (is_number(value) or isinstance(value, Decimal)) and _fits_number(Decimal(str(value))):
        return Attribute("Number", string_value=str(value))
    raise InvalidMessage(
        f"the attribute {name!r} must be text, bytes or a number of up to 38 digits, and not empty"
    )


def _fits_number(number: Decimal) -> bool:
    digits = "".join(map(str, number.as_tuple().digits)).strip("0")
    in_range = number.is_finite() and (not number or Decimal("1e-128") <= abs(number) <= 10**126)
    return in_range and len(digits) <= 38


def _identifier(option: str, value: str) -> str:
    if not (isinstance(value, str) and IDENTIFIER.fullmatch(value)):
        raise InvalidMessage(
            f"{option} must be 1 to 128 ASCII letters, digits or punctuation marks"
        )
    return plain(value)
