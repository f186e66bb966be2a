"""Writes the XML of replies."""

from xml.sax.saxutils import escape

# A parser reads a bare carriage return as a line feed.
ENTITIES = {"\r": "&#13;"}


def document(name: str, value: object, *, namespace: str | None = None) -> bytes:
    declaration = f' xmlns="{namespace}"' if namespace else ""
    root = f"<{name}{declaration}>{_content(value)}</{name}>"
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{root}'.encode()


def _content(value: object) -> str:
    if isinstance(value, dict):
        return "".join(_elements(name, child) for name, child in value.items())
    if isinstance(value, bool):
        return str(value).lower()
    return escape(str(value), ENTITIES)


def _elements(name: str, value: object) -> str:
    """Return one element, or one for each item of a list, or none for `None`."""
    items = value if isinstance(value, list) else [value]
    return "".join(f"<{name}>{_content(item)}</{name}>" for item in items if item is not None)
