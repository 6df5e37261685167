"""A viser server at exactly the address that was asked for."""

from __future__ import annotations

import errno
import io
import socket
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from viser import ViserServer

from gradsurgery_integrations.training.recipes import require


@contextmanager
def listening(host: str, port: int) -> Iterator[ViserServer]:
    require("port", port, 0 <= port < 2**16, "from 0 to 65535")
    require("host", host, bool(host.strip()), "a name or an address")
    _require_free(host, port)
    with redirect_stdout(io.StringIO()):  # its banner shows the address before there is a model
        server = ViserServer(host, port, label="gradsurgery", verbose=False)
    try:
        # Its share button would publish the photos through an outside relay.
        server.gui.configure_theme(control_width="large", show_share_button=False, show_logo=False)
        server.gui.main_panel.dock_right()
        yield server
    finally:
        with redirect_stdout(io.StringIO()):
            server.stop()


def url_of(server: ViserServer) -> str:
    host = server.get_host()
    return f"http://{f'[{host}]' if ':' in host else host}:{server.get_port()}"


def _require_free(host: str, port: int) -> None:
    """viser would move to another port in silence, and on a wrong host wait for ever."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise OSError(f"port {port} is in use: pass another --port, or 0 for any") from None
        raise OSError(f"cannot listen on {host} at port {port}: {error}") from None
