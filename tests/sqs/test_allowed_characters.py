import pytest

from trioruntime._messaging.outgoing import SendLimits
from trioruntime.sqs import InvalidMessage, Outgoing

LIMITS = SendLimits(fifo=False)
XML_RANGES = [(0x9, 0xA), (0xD, 0xD), (0x20, 0xD7FF), (0xE000, 0xFFFD), (0x10000, 0x10FFFF)]


def test_the_characters_of_xml_are_allowed_and_counted_in_utf_8():
    for first, last in XML_RANGES:
        for start in range(first, last + 1, 0x10000):
            text = "".join(map(chr, range(start, min(start + 0x10000, last + 1))))
            assert LIMITS.encode(Outgoing(text))[1] == len(text.encode())


def test_every_other_character_is_refused_with_its_position():
    for code in range(0x10000):
        if not any(first <= code <= last for first, last in XML_RANGES):
            with pytest.raises(InvalidMessage, match=rf"U\+{code:04X} at position 2") as caught:
                LIMITS.encode(Outgoing("é\n" + chr(code)))
            assert caught.value.__context__ is None
