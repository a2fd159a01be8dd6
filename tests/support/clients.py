"""A client that is patient with a busy machine, and requests whose answers nobody waits for."""

import json
import socket
from contextlib import contextmanager

import httpx

# A new connection each time, so that requests spread over a server's API processes.
http = httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


@contextmanager
def sent(url, path, body, headers=None, missing=0):
    """The request is withdrawn on leaving. With `missing`, its body is never whole."""
    data, url = json.dumps(body).encode(), httpx.URL(url)
    fields = {"Host": "here", "Content-Type": "application/json", **(headers or {})}
    fields["Content-Length"] = len(data) + missing
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + data)
        yield
