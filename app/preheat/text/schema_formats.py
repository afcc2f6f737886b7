"""Patterns for JSON Schema's formats. Each matches only strings of its format, though not all of them."""

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[a-z0-9]+(-[a-z0-9]+)*(\.[a-z0-9]+(-[a-z0-9]+)*)*"
_AFTER_SCHEME = rf"://{_HOST}(:\d{{1,4}})?([/?#]([\w.~!$&'()*+,;=:@/?#-]|%[0-9A-Fa-f]{{2}})*)?"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = rf"(\d{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_TIME_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_HEX = "[0-9a-fA-F]"
_HEXTET = f"{_HEX}{{1,4}}"
_BASE64 = "[A-Za-z0-9+/]"

PATTERN_OF_FORMAT = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "duration": rf"^P(\d+W|{_TIME_SPAN}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_TIME_SPAN})?)$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
    "base64": f"^({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)?$",
    "ipv6": f"^({_HEXTET}(:{_HEXTET}){{7}}|({_HEXTET}(:{_HEXTET}){{0,2}})?::({_HEXTET}(:{_HEXTET}){{0,3}})?)$",
    "email": rf"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}\.[a-z]{{2,24}}$",
    "hostname": rf"^{_HOST}$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "http-url": f"^https?{_AFTER_SCHEME}$",
    "uri": rf"^[a-z]{{2,16}}{_AFTER_SCHEME}$",
}
