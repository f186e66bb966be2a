"""The format of the jobs and replies that pass between a worker and its parent.

Each is a header and then a pickle. The pickle is made and sent in chunks, because a large `bytes`
value is then a chunk of its own and is not copied.
"""

import pickle
import struct
from types import SimpleNamespace

# Whether the pickle describes an error, and its size.
HEADER = struct.Struct("!?Q")

Chunks = list[bytes]


def encode(value: object, *, is_error: bool = False) -> Chunks:
    """Return what to send for *value*, or raise what pickling it raises."""
    chunks: Chunks = []

    def write(chunk: bytes | bytearray | pickle.PickleBuffer) -> None:
        # Any other buffer is copied, so that a later change to it is not sent. The pickle needs
        # its bytes in the order of memory, which `bytes(chunk)` would not keep for every array.
        chunks.append(chunk if type(chunk) is bytes else pickle.PickleBuffer(chunk).raw().tobytes())

    pickle.dump(value, SimpleNamespace(write=write))
    header = HEADER.pack(is_error, sum(map(len, chunks)))
    # The first chunk is small, so most messages take one write.
    return [header + chunks[0], *chunks[1:]]
