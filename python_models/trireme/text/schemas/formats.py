"""Patterns for the values of `format`.

Some replace llguidance's own, which allow what validators refuse: 29 February in any year, a 61st second,
a URL without a host.
"""

# llguidance's patterns for these are right as they are.
BUILT_IN = ("uuid", "ipv4", "ipv6", "hostname")

_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_COUNT = "[0-9]{1,5}"
_HOURS = f"T(?:{_COUNT}H(?:{_COUNT}M(?:[0-9]{{1,9}}S)?)?|[0-9]{{1,7}}M(?:[0-9]{{1,9}}S)?|[0-9]{{1,9}}S)"
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_SHORT_IPV6 = (
    (f"(?:{_GROUP}:){{{before}}}:" if before else "::")
    + (f"(?:{_GROUP}(?::{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
)
_IPV6 = f"(?:(?:{_GROUP}:){{7}}{_GROUP}|{'|'.join(_SHORT_IPV6)})"
_IPV4_PREFIX = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_IPV6_PREFIX = f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"

_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
# A last label that reads as a number would make the host an IP address.
_HOST = rf"(?:(?:{_LABEL}\.)*(?:[a-zA-Z]|[0-9]+-*[a-wyzA-WYZ])(?:-*[a-zA-Z0-9])*|{_IPV4}|\[{_IPV6}\])"
_PORT = "(?::(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?"
_URL_CHAR = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_QUERY = rf"(?:\?(?:{_URL_CHAR}|[/?])*)?(?:#(?:{_URL_CHAR}|[/?])*)?"
_PATH = f"(?:/{_URL_CHAR}*)*{_QUERY}"
_USER = f"(?:(?:[a-zA-Z0-9._~!$&'()*+,;=:-]|%{_HEX}{{2}})+@)?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*"
_URI = f"{_SCHEME}:(?://{_USER}{_HOST}{_PORT}|(?:///|/)?{_URL_CHAR}+){_PATH}"
_WORD = "[a-zA-Z0-9_+-]+"  # The standard allows more, and zod does not.
_EMAIL = rf"{_WORD}(?:[.']{_WORD})*@(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": _EMAIL,
    "name-email": f"(?:[a-zA-Z]+ )+<{_EMAIL}>|{_EMAIL}",
    "uri": _URI,
    "url": _URI,
    "http-url": f"https?://{_USER}{_HOST}{_PORT}{_PATH}",
    "multi-host-uri": f"{_SCHEME}://{_USER}{_HOST}{_PORT}(?:,{_HOST}{_PORT})*{_PATH}",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _IPV4_PREFIX),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _IPV6_PREFIX),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_IPV4_PREFIX}|{_IPV6_PREFIX}"),
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _base64("[a-zA-Z0-9+/]")),
    "base64url": _base64("[a-zA-Z0-9_-]"),
    "decimal": r"-?[0-9]+(?:\.[0-9]+)?",
    "fraction": r"-?[0-9]+(?:\.[0-9]+|/[1-9][0-9]*)?",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
}
PATTERNS = {name: f"^(?:{pattern})$" for name, pattern in _PATTERNS.items()}
# For keys of objects, which llguidance holds only to patterns.
KEY_PATTERNS = PATTERNS | {
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "ipv4": f"^{_IPV4}$",
    "ipv6": f"^{_IPV6}$",
    "hostname": rf"^{_LABEL}(?:\.{_LABEL})*$",
}
