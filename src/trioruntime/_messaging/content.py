"""Checks the text and the attributes of a message against SQS's rules. There is no I/O."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal

from .._core.validation import is_number
from .json import encode_json
from .wire import MAX_ATTRIBUTES, MAX_BYTES, Attribute

# Only a topic takes a list.
AttributeValue = str | bytes | int | float | Decimal | Sequence[str | int | float | Decimal | None]

# SQS allows only the characters of XML 1.0 in a body or an attribute. This finds any other.
FORBIDDEN_CHARACTER = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")

# Every byte but those of the control characters that `FORBIDDEN_CHARACTER` finds.
ALLOWED_BYTES = b"\t\n\r" + bytes(range(0x20, 0x100))

# SQS's rule for the name of an attribute. The error in `encode_attribute` puts it in words.
ATTRIBUTE_NAME = re.compile(r"(?!aws\.|amazon\.)(?=.{1,256}$)[\w-]+(\.[\w-]+)*", re.I | re.ASCII)

# The precision and the range that SQS allows in a Number attribute. Zero is allowed too.
MAX_NUMBER_DIGITS = 38
MIN_NUMBER_MAGNITUDE = Decimal("1e-128")
MAX_NUMBER_MAGNITUDE = 10**126

# Returns the text of a `str`, or of a subclass, as exactly a `str`. msgspec refuses to encode a
# subclass, which would fail the whole batch. `str(value)` would call the subclass's `__str__`.
exact_str = str.__str__


class InvalidMessage(ValueError):
    """SQS or SNS would refuse this message, or JSON cannot hold its body, so it was not sent."""


def attributes_size(attributes: Mapping[str, Attribute]) -> int:
    """Return the bytes that SQS counts for *attributes*: each name, type and value."""
    size = 0
    for name, attribute in attributes.items():
        value = attribute.binary_value or (attribute.string_value or "").encode()
        size += len(name) + len(attribute.data_type) + len(value)
    return size


def checked_size(what: str, text: str, limit: int = MAX_BYTES) -> int:
    """Return the size of *text* in UTF-8, or raise if SQS would refuse its content."""
    if not text:
        raise InvalidMessage(f"{what} is empty, which SQS doesn't allow")
    if len(text) > limit:
        # The message will be refused for its size, so don't spend time on searching it.
        return len(text)
    if text.isascii() and text.isprintable():
        # This is the usual case, in which every character is allowed and takes one byte.
        return len(text)
    # A payload may have many megabytes, and this runs on Trio's thread. These tests are several
    # times faster than the search, which only has to say where the character is. A surrogate
    # fails to encode.
    with suppress(UnicodeEncodeError):
        data = text.encode()
        if not (data.translate(None, ALLOWED_BYTES) or "\ufffe" in text or "\uffff" in text):
            return len(data)
    found = FORBIDDEN_CHARACTER.search(text)
    assert found is not None, "the tests above refuse only what the pattern finds"
    where = f"U+{ord(found[0]):04X} at position {found.start()}"
    raise InvalidMessage(f"{what} holds {where}, a character that SQS doesn't allow")


def encode_attributes(
    values: Mapping[str, AttributeValue], *, for_topic: bool = False
) -> dict[str, Attribute]:
    """Return *values* as SQS or SNS takes them, or raise `InvalidMessage`."""
    if not hasattr(values, "items"):
        raise InvalidMessage(f"attributes must map names to values, got {type(values).__name__}")
    if len(values) > MAX_ATTRIBUTES:
        raise InvalidMessage(f"SQS allows {MAX_ATTRIBUTES} attributes, got {len(values)}")
    attributes: dict[str, Attribute] = {}
    for name, value in values.items():
        # This comes first because it also checks that the name is a string.
        attribute = encode_attribute(name, value, for_topic=for_topic)
        attributes[exact_str(name)] = attribute
    return attributes


def encode_attribute(name: str, value: AttributeValue, *, for_topic: bool = False) -> Attribute:
    if not (isinstance(name, str) and ATTRIBUTE_NAME.fullmatch(name)):
        raise InvalidMessage(
            "an attribute's name must be up to 256 letters, digits, '-', '_' and inner dots, not "
            f"beginning with 'AWS.' or 'Amazon.', got {name!r:.300}"
        )
    if isinstance(value, str):
        if checked_size(f"the attribute {name!r}", value) > MAX_BYTES:
            raise InvalidMessage(
                f"the attribute {name!r} is over {MAX_BYTES:,} bytes, which is the most that SQS "
                "allows in a whole message; put the data in the body"
            )
        return Attribute("String", string_value=exact_str(value))
    if isinstance(value, bytes) and value:
        return Attribute("Binary", binary_value=bytes(value))
    if number := _number_text(value):
        return Attribute("Number", string_value=number)
    if isinstance(value, list | tuple):
        if not for_topic:
            raise InvalidMessage(f"the attribute {name!r} is a list, which only a topic takes")
        items = ",".join(_array_item_text(name, item) for item in value)
        return Attribute("String.Array", string_value=f"[{items}]")
    raise InvalidMessage(
        f"the attribute {name!r} must be text, bytes or a number of up to {MAX_NUMBER_DIGITS} "
        "digits, and not empty, NaN or infinite"
    )


def _array_item_text(name: str, item: object) -> str:
    """Return the JSON of one item of the list in the attribute *name*."""
    if item is None or isinstance(item, str | bool):
        return encode_json(item)
    if number := _number_text(item):
        return number
    raise InvalidMessage(
        f"the list in the attribute {name!r} may hold only text, True, False, None and finite "
        f"numbers of up to {MAX_NUMBER_DIGITS} digits"
    )


def _number_text(value: object) -> str | None:
    """Return *value* as text if it is a number that an attribute can hold."""
    # As in `json`, the base class writes the number. An enum's `str` may be its name.
    if isinstance(value, Decimal):
        text = str(value)
    elif is_number(value):
        text = int.__repr__(value) if isinstance(value, int) else float.__repr__(value)
    else:
        return None
    return text if _fits_number(Decimal(text)) else None


def _fits_number(number: Decimal) -> bool:
    """Say whether *number* is within the range and the precision of a Number attribute."""
    if not number.is_finite():
        return False
    if number != 0 and not MIN_NUMBER_MAGNITUDE <= number.copy_abs() <= MAX_NUMBER_MAGNITUDE:
        return False
    significant_digits = "".join(map(str, number.as_tuple().digits)).strip("0")
    return len(significant_digits) <= MAX_NUMBER_DIGITS
