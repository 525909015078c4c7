"""Who may use a server: under which host names, and with which key."""

import hmac
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import ip_address

from pangu_dialogue.console import notice
from pangu_dialogue.errors import ConfigError

_LOOPBACK_NAMES = ("localhost", "*.localhost")
_NAME_AND_PORT = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9*._-]+?)\.?)(?::\d*)?")


@dataclass(frozen=True)
class AccessRules:
    """The Host header is checked to prevent DNS rebinding.

    In that attack, a web page points its own host name at this machine, and the browser then lets it read our answers.
    So a request must carry a name that is known to be ours, or an IP address, which cannot be pointed elsewhere.
    """

    key: str | None = None
    host_names: Sequence[str] = ()
    allows_any_address: bool = False

    def allows_host(self, header: str | None) -> bool:
        if header is None:  # Some health checks send none. A browser always does.
            return True
        if not (name := _name_in(header)):
            return False
        if any(fnmatchcase(name, allowed) for allowed in (*_LOOPBACK_NAMES, *self.host_names)):
            return True
        try:
            return ip_address(name).is_loopback or self.allows_any_address
        except ValueError:
            return False

    def allows_authorization(self, header: bytes) -> bool:
        scheme, _, key = header.partition(b" ")
        return not self.key or (hmac.compare_digest(key.strip(), self.key.encode()) and scheme.lower() == b"bearer")


def access_rules(listener: socket.socket, host: str, api_key: str | None, allowed_hosts: Sequence[str]) -> AccessRules:
    """A server that other machines can reach, directly or through a proxy, gets a key if it was given none."""
    if api_key is not None and not (api_key and all("!" <= char <= "~" for char in api_key)):
        raise ConfigError("--api-key: a header carries only ASCII without spaces, and not nothing. Choose another key.")
    for given in allowed_hosts:
        if not _name_in(given):
            raise ConfigError(f"--allow-host {given}: expected a host name in ASCII, such as chat.example.com.")
    is_local = ip_address(listener.getsockname()[0]).is_loopback
    if not api_key and (allowed_hosts or not is_local):
        api_key = secrets.token_hex(16)
        notice(f"Other machines can reach this server, so it asks for a key. For this run, the key is {api_key}")
        notice("To keep one key across restarts, set PANGU_DIALOGUE_API_KEY or pass --api-key.")
    names = [host, *allowed_hosts, *([] if is_local else [socket.gethostname()])]
    return AccessRules(api_key, list(filter(None, map(_name_in, names))), allows_any_address=not is_local)


def _name_in(host: str) -> str | None:
    """The host name without its port, which a proxy or a tunnel may change."""
    found = _NAME_AND_PORT.fullmatch(host.lower())
    return found and (found[1] or found[2])
