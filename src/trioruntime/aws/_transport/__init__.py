"""Sends signed requests over HTTP and reads the replies.

`common` defines the `Transport` interface. The usual transport is a `pool` of `direct`
connections, whose replies `parser` reads. `via_httpx` serves proxies and the user's own transport.
`by_host` keeps one of these for each host, for a service that has several.
"""
