"""AWS's query protocol, which SNS and STS speak: a form goes in, and XML comes out."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from ._http import Decoded, HttpReply, HttpRequest, check_size, new_request_id
from ._service import ErrorReply, Json
from ._xml import document

# The most fields in a form, and the most dotted parts in a field's name. SNS needs nine parts.
MAX_FIELDS = 10_000
MAX_DEPTH = 16


class QueryCodec:
    """Implements `Codec`. Parameters and results have the form that they would have in JSON."""

    throttling = ErrorReply("Throttling", "Rate exceeded.")

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def decode(self, request: HttpRequest) -> Decoded:
        check_size(request.body)
        try:
            fields = parse_qsl(
                request.body.decode(),
                keep_blank_values=True,
                errors="strict",
                max_num_fields=MAX_FIELDS,
            )
            params = {name: _collect(value) for name, value in _nest(fields).items()}
        except (ValueError, TypeError, KeyError, AttributeError):
            text = "The request's body must be a form in UTF-8, as the query protocol defines it."
            raise ErrorReply("MalformedQueryString", text) from None
        params.pop("Version", None)
        return Decoded(str(params.pop("Action", "")), params)

    def encode(self, operation: str, result: Json) -> HttpReply:
        request_id = new_request_id()
        content = {
            f"{operation}Result": {name: _spell_out(value) for name, value in result.items()},
            "ResponseMetadata": {"RequestId": request_id},
        }
        return self._reply(200, f"{operation}Response", content, request_id)

    def encode_error(self, error: ErrorReply) -> HttpReply:
        request_id = new_request_id()
        content = {
            "Error": {"Type": error.at_fault, "Code": error.code, "Message": str(error)},
            "RequestId": request_id,
        }
        return self._reply(error.status, "ErrorResponse", content, request_id)

    def _reply(self, status: int, root: str, content: Json, request_id: str) -> HttpReply:
        headers = {"content-type": "text/xml", "x-amzn-requestid": request_id}
        return HttpReply(status, headers, document(root, content, namespace=self._namespace))


def _nest(fields: Iterable[tuple[str, str]]) -> Json:
    """Turn `a.b=c` into `{"a": {"b": "c"}}`."""
    root: Json = {}
    for name, value in fields:
        *parents, leaf = name.split(".", MAX_DEPTH)
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return root


def _collect(node: Any) -> Any:
    """Turn the numbered children of `member` into a list, and those of `entry` into a map."""
    if isinstance(node, str):
        return node
    if "member" in node:
        return _in_order(node["member"])
    if "entry" in node:
        # Message attributes have their own names for a key and a value.
        return dict(
            (entry["Name"], entry.get("Value", {}))
            if "Name" in entry
            else (entry["key"], entry["value"])
            for entry in _in_order(node["entry"])
        )
    return {name: _collect(child) for name, child in node.items()}


def _in_order(numbered: Json) -> list[Any]:
    return [_collect(numbered[number]) for number in sorted(numbered, key=int)]


def _spell_out(value: object) -> object:
    """Give a list or a map in a result the elements that the protocol wraps its items in."""
    if isinstance(value, list):
        return {"member": value}
    if isinstance(value, dict):
        return {"entry": [{"key": key, "value": item} for key, item in value.items()]}
    return value
