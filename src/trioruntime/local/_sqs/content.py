"""What a sender puts in a message: SQS's rules for it, and its checksums."""

import decimal
import hashlib
import re
from collections.abc import Mapping

from .._service import ErrorReply, Json, Shape, check_range, invalid, missing

# SQS's limits for one message. The delay is in seconds.
MAX_BYTES = 2**20
MAX_ATTRIBUTES = 10
MAX_DELAY = 900

# A character that XML does not allow, which SQS refuses in a body or an attribute.
FORBIDDEN_CHARACTER = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# The forms of an attribute's name, of its type, and of a value of the type Number.
ATTRIBUTE_NAME = re.compile(
    r"(?!aws\.|amazon\.)(?=.{1,256}$)[\w-]+(\.[\w-]+)*", re.ASCII | re.IGNORECASE
)
DATA_TYPE = re.compile(r"(?=.{1,256}$)(String|Number|Binary)(\..+)?")
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,9})?", re.ASCII)
# The form of a group id, a deduplication id or a receive's attempt id.
TOKEN = re.compile("[!-~]{1,128}")

# The precision and the range of a Number attribute that is not zero.
MAX_DIGITS = 38
MIN_MAGNITUDE = decimal.Decimal("1e-128")
MAX_MAGNITUDE = decimal.Decimal("1e126")


class Attribute(Shape):
    data_type: str = ""
    string_value: str = ""
    binary_value: bytes = b""

    @property
    def value(self) -> str | bytes:
        return self.binary_value if self.data_type.startswith("Binary") else self.string_value


class Content(Shape):
    """The parameters of SendMessage, or of one entry of SendMessageBatch."""

    message_body: str = ""
    # msgspec copies an empty default for each instance, so these two are not shared.
    message_attributes: dict[str, Attribute] = {}  # noqa: RUF012
    message_system_attributes: dict[str, Attribute] = {}  # noqa: RUF012
    message_group_id: str | None = None
    message_deduplication_id: str | None = None
    delay_seconds: int | None = None

    def size(self) -> int:
        """Return the bytes that count toward the size limit. System attributes do not count."""
        return size_of(self.message_body, self.message_attributes)

    def checksums(self) -> Json:
        sums = {"MD5OfMessageBody": md5(self.message_body)}
        if self.message_attributes:
            sums["MD5OfMessageAttributes"] = md5_of_attributes(self.message_attributes)
        if self.message_system_attributes:
            sums["MD5OfMessageSystemAttributes"] = md5_of_attributes(self.message_system_attributes)
        return sums


def size_of(body: str, attributes: Mapping[str, Attribute]) -> int:
    parts: list[str | bytes] = [body]
    for name, attribute in attributes.items():
        parts += [name, attribute.data_type, attribute.value]
    return sum(len(_bytes(part)) for part in parts)


def check(content: Content, max_bytes: int) -> None:
    """Raise `ErrorReply` if *content* breaks a rule that holds for both kinds of queue."""
    if not content.message_body:
        raise missing("MessageBody")
    if content.size() > max_bytes:
        raise invalid("MessageBody", f"Message must be shorter than {max_bytes} bytes")
    _check_characters(content.message_body, "the message body", "InvalidMessageContents")
    if len(content.message_attributes) > MAX_ATTRIBUTES:
        raise invalid("MessageAttributes", f"A message may have {MAX_ATTRIBUTES} at most")
    if content.message_system_attributes.keys() - {"AWSTraceHeader"}:
        raise invalid("MessageSystemAttributes", "The only one is AWSTraceHeader")
    for attributes in (content.message_attributes, content.message_system_attributes):
        for name, attribute in attributes.items():
            check_attribute(name, attribute)
    check_range("DelaySeconds", content.delay_seconds or 0, 0, MAX_DELAY)
    check_token("MessageGroupId", content.message_group_id)
    check_token("MessageDeduplicationId", content.message_deduplication_id)


def md5(data: str | bytes) -> str:
    return hashlib.md5(_bytes(data), usedforsecurity=False).hexdigest()


def md5_of_attributes(attributes: Mapping[str, Attribute]) -> str:
    """Return the checksum of *attributes*, in the encoding that SQS documents for it."""
    parts = []
    for name in sorted(attributes):
        attribute = attributes[name]
        transport_type = b"\x02" if isinstance(attribute.value, bytes) else b"\x01"
        parts += [
            _length_prefixed(name),
            _length_prefixed(attribute.data_type),
            transport_type,
            _length_prefixed(attribute.value),
        ]
    return md5(b"".join(parts))


def _length_prefixed(value: str | bytes) -> bytes:
    data = _bytes(value)
    return len(data).to_bytes(4) + data


def _bytes(value: str | bytes) -> bytes:
    # A lone surrogate has to be measured before `_check_characters` refuses it.
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value


def _check_characters(text: str, place: str, code: str) -> None:
    if found := FORBIDDEN_CHARACTER.search(text):
        message = f"Invalid character U+{ord(found[0]):04X} was found in {place}."
        raise ErrorReply(code, message)


def check_token(parameter: str, token: str | None) -> None:
    if token is not None and not TOKEN.fullmatch(token):
        raise invalid(parameter, "Must be 1 to 128 ASCII letters, digits and punctuation marks")


def check_attribute(name: str, attribute: Attribute) -> None:
    place = f"the attribute {name[:256]!r}"
    if not ATTRIBUTE_NAME.fullmatch(name):
        raise invalid("MessageAttributes", f"The name of {place} is malformed or reserved")
    if not DATA_TYPE.fullmatch(attribute.data_type):
        raise invalid("MessageAttributes", f"The type of {place} is not String, Number or Binary")
    if not attribute.value:
        text = (
            f"Message (user) attribute {name!r} must contain a non-empty value of type "
            f"{attribute.data_type!r}."
        )
        raise ErrorReply("InvalidParameterValue", text)
    if attribute.string_value and attribute.binary_value:
        raise invalid("MessageAttributes", f"There must be one value, of its type, in {place}")
    _check_characters(attribute.data_type + attribute.string_value, place, "InvalidParameterValue")
    if attribute.data_type.startswith("Number") and not _is_number(attribute.string_value):
        raise invalid("MessageAttributes", f"The value of {place} is not a number in SQS's range")


def _is_number(text: str) -> bool:
    if not NUMBER.fullmatch(text):
        return False
    magnitude = decimal.Decimal(text).copy_abs()
    if magnitude.is_zero():
        return True
    significant_digits = "".join(map(str, magnitude.as_tuple().digits)).strip("0")
    return len(significant_digits) <= MAX_DIGITS and MIN_MAGNITUDE <= magnitude <= MAX_MAGNITUDE
