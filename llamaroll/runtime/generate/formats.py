"""The formats of strings that jsonschema checks only with further packages, or hardly at all.

They are regular expressions that Python and llguidance read alike, so that one both judges a value and guides the
next try. Dates, times and durations follow RFC 3339, except that a duration may skip units, as in ISO 8601.
"""

_DAY = "(0[13578]|1[02])-(0[1-9]|[12]#|3[01])|(0[469]|11)-(0[1-9]|[12]#|30)|02-(0[1-9]|1#|2[0-8])"
_LEAP_YEAR = "##(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DATE = f"(####-({_DAY})|({_LEAP_YEAR})-02-29)"
_HOUR = "([01]#|2[0-3]):[0-5]#"
_TIME = rf"{_HOUR}:([0-5]#|60)(\.#{{1,9}})?([Zz]|[+-]{_HOUR})"
_SECONDS = r"#+(\.#+)?S"
_CLOCK = f"T(#+H(#+M)?({_SECONDS})?|#+M({_SECONDS})?|{_SECONDS})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_BYTE = "(25[0-5]|2[0-4]#|1##|[1-9]?#)"
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_IN_A_URI = r"([A-Za-z0-9._~:/?\x23\[\]@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*"
_IN_AN_IRI = r'[^\x00-\x20"<>\\^`{|}]*'

FORMATS = {
    name: pattern.replace("#", "[0-9]")
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": f"-?P(#+W|(#+Y(#+M)?(#+D)?|#+M(#+D)?|#+D)({_CLOCK})?|{_CLOCK})",
        "email": rf"[A-Za-z0-9.!\x23$%&'*+/=?^_`{{|}}~-]+@({_HOST}|\[[A-Za-z0-9:.]+\])",
        "hostname": rf"{_HOST}\.?",
        "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
        "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
        "uri": _SCHEME + _IN_A_URI,
        "uri-reference": _IN_A_URI,
        "iri": _SCHEME + _IN_AN_IRI,
        "iri-reference": _IN_AN_IRI,
    }.items()
}
