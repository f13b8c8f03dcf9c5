"""Keeps web pages away from a server that has no key.

A browser lets any page post to 127.0.0.1, and says so in `Origin`. A page can also have its own name resolve to this
machine, which shows in `Host`. Programs send no `Origin`.
"""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from ...errors import OptionError

ANY = "*"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _name_in(host: str) -> str | None:
    """The name or address in a `Host` header, without its port. None if the header holds anything else."""
    try:
        parts = urlsplit(f"//{host}")
        is_whole = parts.netloc == host and parts.username is None and parts.port != 0
    except ValueError:
        return None
    return parts.hostname.rstrip(".") if is_whole and parts.hostname else None


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _to_origin(text: str) -> str:
    scheme, _, host = text.lower().removesuffix("/").partition("://")
    if text != ANY and (not scheme or _name_in(host) is None or ANY in host):
        raise OptionError(f"--allow-origin takes a page's scheme and host, such as https://example.org, not {text!r}")
    return text if text == ANY else f"{scheme}://{host.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"


def _to_host(text: str) -> str:
    if (name := _name_in(text)) is None or (ANY in name and name != ANY):
        raise OptionError(f"--allow-host takes a name of this machine, such as example.org, not {text!r}")
    return name


@dataclass(frozen=True)
class OriginPolicy:
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    listens_on: str = "localhost"
    is_on_loopback: bool = True  # elsewhere, the server cannot know all of its names

    @classmethod
    def of(cls, origins: Sequence[str], hosts: Sequence[str], listens_on: str, is_on_loopback: bool) -> "OriginPolicy":
        """The policy of --allow-origin, --allow-host and --host."""
        return cls(tuple(map(_to_origin, origins)), tuple(map(_to_host, hosts)), listens_on.lower(), is_on_loopback)

    def _knows(self, host: str) -> bool:
        name = _name_in(host)
        return ANY in self.hosts or (
            name is not None and (name in (*self.hosts, self.listens_on) or _is_loopback(name))
        )

    def refusal(self, host: str | None, origin: str | None, has_pages: bool = False) -> str | None:
        """Why a request with these headers is refused. A server with pages admits its own under any name."""
        if self.is_on_loopback and host is not None and not self._knows(host):
            return f"this server does not answer to the name {host[:100]!r}: --allow-host admits it"
        if origin is None or ANY in self.origins or origin in self.origins:
            return None
        page = origin.partition("://")[2]
        is_proxied = has_pages and page in self.hosts  # by a proxy that sends its own `Host`
        is_own = is_proxied or (page == host and (has_pages or self._knows(page)))
        return None if is_own else f"this server takes no requests from {origin[:100]!r}: --allow-origin admits it"
