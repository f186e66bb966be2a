"""The one call that sets a task's protection, through the ECS agent."""

from http import HTTPStatus

import httpx
import msgspec
import trio

# The seconds that the agent has to answer.
CALL_TIMEOUT = 5


class AgentError(Exception):
    """The agent did not set the protection. *reason* is its own code for why, if it gave one."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Problem(msgspec.Struct, rename="pascal"):
    reason: str | None = None
    code: str | None = None


class Protection(msgspec.Struct, rename="pascal"):
    protection_enabled: bool


class Reply(msgspec.Struct):
    protection: Protection | None = None
    failure: Problem | None = None
    error: Problem | None = None


async def set_protection(client: httpx.AsyncClient, minutes: int | None) -> None:
    """Protect the task for *minutes*, or release it if that is None. Raise `AgentError` if not."""
    enabled = minutes is not None
    state = {"ProtectionEnabled": enabled} | ({"ExpiresInMinutes": minutes} if enabled else {})
    try:
        with trio.fail_after(CALL_TIMEOUT):
            response = await client.put("task-protection/v1/state", json=state)
    except (httpx.HTTPError, trio.TooSlowError) as error:
        raise AgentError(f"the ECS agent did not answer ({type(error).__name__})") from None
    try:
        reply = msgspec.json.decode(response.content, type=Reply)
    except msgspec.MsgspecError:
        reply = Reply()
    # A refusal has status 200 too, so only the body shows a success.
    if response.status_code == HTTPStatus.OK and reply.protection == Protection(enabled):
        return
    problem = reply.failure or reply.error or Problem()
    reason = problem.reason or problem.code or ""
    text = f"the ECS agent answered {reason or 'something else'!r:.100}"
    text += f" with status {response.status_code}"
    if "AccessDenied" in reason:
        text += "; allow ecs:UpdateTaskProtection in the task's role"
    raise AgentError(text, reason)
