"""What a sender puts in a message: SQS's rules for it, and its checksums."""

import decimal
import hashlib
import re
from collections.abc import Mapping

from .._service import Json, Refusal, Shape, invalid, missing, within

MAX_BYTES = 2**20
MAX_ATTRIBUTES = 10
MAX_DELAY = 900

FORBIDDEN = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
NAME = re.compile(r"(?!aws\.|amazon\.)(?=.{1,256}$)[\w-]+(\.[\w-]+)*", re.ASCII | re.IGNORECASE)
DATA_TYPE = re.compile(r"(?=.{1,256}$)(String|Number|Binary)(\..+)?")
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,9})?", re.ASCII)
TOKEN = re.compile("[!-~]{1,128}")


class Attribute(Shape):
    data_type: str = ""
    string_value: str = ""
    binary_value: bytes = b""

    @property
    def value(self) -> str | bytes:
        return self.binary_value if self.data_type.startswith("Binary") else self.string_value


class Content(Shape):
    message_body: str = ""
    message_attributes: dict[str, Attribute] = {}  # noqa: RUF012  # msgspec copies it.
    message_system_attributes: dict[str, Attribute] = {}  # noqa: RUF012
    message_group_id: str | None = None
    message_deduplication_id: str | None = None
    delay_seconds: int | None = None

    def size(self) -> int:
        parts: list[str | bytes] = [self.message_body]
        for name, attribute in self.message_attributes.items():
            parts += name, attribute.data_type, attribute.value
        return sum(len(_bytes(part)) for part in parts)

    def checksums(self) -> Json:
        sums = {"MD5OfMessageBody": md5(self.message_body)}
        if self.message_attributes:
            sums["MD5OfMessageAttributes"] = md5_of_attributes(self.message_attributes)
        if self.message_system_attributes:
            sums["MD5OfMessageSystemAttributes"] = md5_of_attributes(self.message_system_attributes)
        return sums


def check(content: Content, max_bytes: int) -> None:
    """Raise `Refusal` if *content* breaks a rule that holds for both kinds of queue."""
    if not content.message_body:
        raise missing("MessageBody")
    if content.size() > max_bytes:
        raise invalid("MessageBody", f"Message must be shorter than {max_bytes} bytes")
    _check_characters(content.message_body, "the message body")
    if len(content.message_attributes) > MAX_ATTRIBUTES:
        raise invalid("MessageAttributes", f"A message may have {MAX_ATTRIBUTES} at most")
    if content.message_system_attributes.keys() - {"AWSTraceHeader"}:
        raise invalid("MessageSystemAttributes", "The only one is AWSTraceHeader")
    for attributes in (content.message_attributes, content.message_system_attributes):
        for name, attribute in attributes.items():
            _check_attribute(name, attribute)
    within("DelaySeconds", content.delay_seconds or 0, 0, MAX_DELAY)
    _check_token("MessageGroupId", content.message_group_id)
    _check_token("MessageDeduplicationId", content.message_deduplication_id)


def md5(data: str | bytes) -> str:
    return hashlib.md5(_bytes(data), usedforsecurity=False).hexdigest()


def md5_of_attributes(attributes: Mapping[str, Attribute]) -> str:
    parts = []
    for name in sorted(attributes):
        attribute = attributes[name]
        kind = b"\x02" if isinstance(attribute.value, bytes) else b"\x01"
        parts += [_framed(name), _framed(attribute.data_type), kind, _framed(attribute.value)]
    return md5(b"".join(parts))


def _framed(value: str | bytes) -> bytes:
    data = _bytes(value)
    return len(data).to_bytes(4) + data


def _bytes(value: str | bytes) -> bytes:
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value


def _check_characters(text: str, place: str) -> None:
    if found := FORBIDDEN.search(text):
        message = f"Invalid character U+{ord(found[0]):04X} was found in {place}."
        raise Refusal("InvalidMessageContents", message)


def _check_token(parameter: str, token: str | None) -> None:
    if token is not None and not TOKEN.fullmatch(token):
        raise invalid(parameter, "Must be 1 to 128 ASCII letters, digits and punctuation marks")


def _check_attribute(name: str, attribute: Attribute) -> None:
    place = f"the attribute {name[:256]!r}"
    if not NAME.fullmatch(name):
        raise invalid("MessageAttributes", f"The name of {place} is malformed or reserved")
    if not DATA_TYPE.fullmatch(attribute.data_type):
        raise invalid("MessageAttributes", f"The type of {place} is not String, Number or Binary")
    if not attribute.value or (attribute.string_value and attribute.binary_value):
        raise invalid("MessageAttributes", f"There must be one value, of its type, in {place}")
    _check_characters(attribute.data_type + attribute.string_value, place)
    if attribute.data_type.startswith("Number") and not _is_number(attribute.string_value):
        raise invalid("MessageAttributes", f"The value of {place} is not a number in SQS's range")


def _is_number(text: str) -> bool:
    if not NUMBER.fullmatch(text):
        return False
    size = decimal.Decimal(text).copy_abs()
    digits = "".join(map(str, size.as_tuple().digits)).strip("0")
    in_range = decimal.Decimal("1e-128") <= size <= decimal.Decimal("1e126")
    return not digits or (len(digits) <= 38 and in_range)
