"""Which addresses a webhook may be sent to: public ones, and those that the operator has listed."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx

from ckptforge.errors import ConversionError

Address = IPv4Address | IPv6Address
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_IETF_ASSIGNMENTS = IPv4Network("192.0.0.0/24")  # some clouds serve their metadata here


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and address not in _IETF_ASSIGNMENTS
    translated = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
    if inner := address.ipv4_mapped or address.sixtofour or translated:
        return _is_public(inner)
    return address.is_global and address in _GLOBAL_UNICAST


class AddressPolicy:
    def __init__(self, listed: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in listed:
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                self._names.add(entry.lower().rstrip("."))

    def require(self, host: str, address: str) -> None:
        parsed = ip_address(address)
        listed = host.lower().rstrip(".") in self._names or any(parsed in network for network in self._networks)
        if not (listed or _is_public(parsed)):
            message = f"The webhook's host {host} is a private address. List it in CKPTFORGE_WEBHOOK_HOSTS."
            raise ConversionError("access_denied", message)

    def parse(self, text: str) -> httpx.URL:
        """Refuses what can be told without a lookup. The address that is dialled is checked on every try."""
        try:
            url = httpx.URL(text)
            valid = url.scheme in ("http", "https") and url.host and not url.userinfo and 0 < (url.port or 1) < 2**16
        except (httpx.InvalidURL, ValueError):
            valid = False
        if not valid:
            raise ConversionError("invalid_recipe", "Give an http(s) URL, without a user or password.")
        with suppress(ValueError):  # a name, not an address
            self.require(url.host, "127.0.0.1" if url.host.rstrip(".") == "localhost" else url.host)
        return url
