"""The two operations of SNS that a publisher calls, for `server.py`. Every ARN means one topic."""

import uuid
from urllib.parse import parse_qsl

REPLY = (
    '<{action}Response xmlns="http://sns.amazonaws.com/doc/2010-03-31/">'
    "<{action}Result>{result}</{action}Result>"
    "<ResponseMetadata><RequestId>5f0c7c1e-8a5b-5d47-9c3e-2b6f1d0a4e98</RequestId>"
    "</ResponseMetadata></{action}Response>"
)


def answer_sns(request: bytes) -> tuple[str, int, bytes]:
    """Return the operation of *request*, how many messages it published, and the reply."""
    params = dict(parse_qsl(request.decode()))
    action = params["Action"]
    ids = [value for name, value in params.items() if name.endswith(".Id")]
    if action == "PublishBatch":
        members = "".join(
            f"<member><Id>{each}</Id><MessageId>{uuid.uuid4()}</MessageId></member>" for each in ids
        )
        result = f"<Failed/><Successful>{members}</Successful>"
    else:
        result = "<Attributes/>"
    return action, len(ids), REPLY.format(action=action, result=result).encode()
