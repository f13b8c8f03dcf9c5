"""`--host` and `--port`, for the commands that serve."""

import ipaddress
import socket

from ..errors import OptionError


def listen(host: str, port: int) -> socket.socket:
    """Opens a listening socket. Call it first, so that a port that is taken is found before a model is loaded."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family)
    except (OSError, TypeError, ValueError) as error:
        raise OptionError(f"cannot listen on {host}, port {port or 'any'}: {error}") from error


def is_loopback(listener: socket.socket) -> bool:
    """Whether only this machine can connect."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
