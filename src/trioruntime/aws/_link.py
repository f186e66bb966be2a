"""One attempt at a call: take a slot, sign, send, and learn from a refusal."""

import time

import trio

from .._core.errors import LifecycleError
from ._errors import AwsError, reworded
from ._http import Reply, Transport
from ._keyring import Keyring
from ._refusals import BAD_SIGNATURE, EXPIRED, refusal, server_time
from ._services import Service
from ._signing import Keys, Signer

# Polls hold their connections for seconds, so they have slots of their own.
MAX_POLLS = 128
MAX_OTHER_CALLS = 128

# AWS allows a clock to be five minutes off. Much less than that explains no refusal.
SKEW_SECONDS = 240


def closed_error() -> LifecycleError:
    return LifecycleError("This AwsClient is closed, and can't be opened again; make a new one")


class Link:
    """The way to one service. It owns *transport*."""

    def __init__(self, service: Service, transport: Transport, keyring: Keyring) -> None:
        self.service = service
        self._transport = transport
        self._keyring = keyring
        self._polls = trio.Semaphore(MAX_POLLS)
        self._other_calls = trio.Semaphore(MAX_OTHER_CALLS)
        self._signers: dict[str, Signer] = {}
        self._skew = 0.0
        self._closed = False

    async def attempt(self, operation: str, body: bytes) -> Reply:
        """Send *body* once, and return a successful reply or raise `AwsError`."""
        slots = self._polls if operation == "ReceiveMessage" else self._other_calls
        try:
            slots.acquire_nowait()  # Sending is a checkpoint, and a second one is not free.
        except trio.WouldBlock:
            await slots.acquire()
        try:
            keys = await self._keyring.keys()
            if self._closed:
                raise closed_error()
            skew = self._skew
            reply = await self._transport.send(self._signer(operation, keys).sign(body), body)
        finally:
            slots.release()
        if 200 <= reply.status < 300:
            return reply

        error = refusal(reply, self.service, operation, keys, body)
        if error.matches(*EXPIRED):
            self._keyring.reject(keys)
        elif error.matches(*BAD_SIGNATURE):
            error = self._correct_clock(reply, error, skew)
        raise error

    def close(self) -> None:
        self._closed = True
        self._transport.close()

    def _signer(self, operation: str, keys: Keys) -> Signer:
        second = int(time.time() + self._skew)
        signer = self._signers.get(operation)
        if signer is None or signer.second != second or signer.keys is not keys:
            signer = self._signers[operation] = Signer(self.service, operation, keys, second)
        return signer

    def _correct_clock(self, reply: Reply, error: AwsError, signed_with: float) -> AwsError:
        """If the clock explains *error*, adopt the server's time and return an error to retry."""
        theirs = server_time(reply)
        if theirs is None or abs((skew := theirs - time.time()) - signed_with) < SKEW_SECONDS:
            return error
        self._skew = skew
        text = (
            f"this machine's clock is {abs(skew):,.0f} s {'behind' if skew > 0 else 'ahead of'} "
            "the server's; later requests allow for that skew"
        )
        return reworded(error, text, retryable=True)
