"""Serves HTTP/1 on a bridge's asyncio loop, so that a request does not cross between the loops.

Trio accepts each connection, and reads its first request. If that is for the app, Trio lends the
socket and the `Http1State` to the loop. The loop serves requests until the input holds something
else, such as a probe, an upgrade or the end, and then gives both back.

Trio keeps the connection's timeouts, slow writes and close. It can take back an idle connection
without the loop's help, so a loop that is blocked holds up no probe.
"""
