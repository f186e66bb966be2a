"""Text for a terminal."""

ERASE_LINE = "\r\033[K"


def escaped(text: str) -> str:
    """Return *text* as one line that cannot steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def messages(number: int) -> str:
    return counted(number, "message")
