"""Finding secrets in text: keys by their shape, and values by their name. Each search takes linear time."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

Span = tuple[int, int]
# Nearly any value of a `password` or a `key` is a secret. The value of a `token` must look random.
Kind = Literal["password", "key", "token", "cookie"]

REDACTED = "[REDACTED]"

# Where a word may begin: also after an escape, as in JSON that a tool returned or in a URL.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_PREFIXES = ("glpat-", "sb_secret_", "sbp_", "gsk_", "xai-", "pplx-", "tvly-", "whsec_", "shpat_", "dop_v1_", "ya29.")
# Each comes with lower-case words, one of which a match must hold: looking for those is many times as fast.
_SHAPES = [
    (hints, re.compile(pattern, re.ASCII))
    for hints, pattern in (
        (("hf_", "npm_"), rf"{_START}(?:hf|npm)_[A-Za-z0-9]{{20,}}"),
        (("sk-", "k_live_", "k_test_"), rf"{_START}(?:sk-|[sr]k_(?:live|test)_)(?=[\w-]{{0,200}}[0-9A-Z])[\w-]{{16,}}"),
        (("akia", "asia"), rf"{_START}A[KS]IA[0-9A-Z]{{16}}\b"),
        (("aiza",), rf"{_START}AIza[\w-]{{35}}"),
        (("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"), rf"{_START}(?:gh[pousr]|github_pat)_\w{{30,}}"),
        (
            ("xox", *_PREFIXES),
            rf"{_START}(?:xox[a-z]-|{'|'.join(map(re.escape, _PREFIXES))})(?=[\w-]{{0,200}}[0-9A-Z])[\w-]{{16,}}",
        ),
        (("pypi-age",), r"pypi-AgE[\w-]{50,}"),
        (("sg.",), rf"{_START}SG\.[\w-]{{22}}\.[\w-]{{43}}"),
        (("hooks",), r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?P<secret>[\w/-]{20,})"),
        (("eyj",), rf"{_START}eyJ[\w-]{{8,2000}}+\.eyJ[\w-]{{8,}}+\.[\w-]*"),
        (
            ("private key",),
            r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----[\s\S]*?(?:-----END [A-Z ]{0,30}-----|$)",
        ),
        (("://",), r"""://[^\s/:@"',]{0,200}:(?P<secret>[^\s/@"',]{1,500})@"""),
        (("bearer ",), r"[Bb]earer (?P<secret>(?=[\w.~+/-]{1,200}\d)[\w.~+/-]{12,}=*)"),
        (("curl ",), r"""(?<=\s)(?:-u|--user)[ =]["']?[\w.@-]{1,100}:(?P<secret>[^\s"'$][^\s"']{3,})"""),
        (("sig=", "signature="), r"[?&](?:sig|X-(?:Amz|Goog)-Signature)=(?P<secret>[\w%+/=]{20,})"),
        (
            ("identified by", "password '"),
            r"(?:IDENTIFIED BY|identified by|PASSWORD|with password) '(?P<secret>[^'\n]{4,200})'",
        ),
        (("machine ",), r"\blogin \S{1,200}\s{1,8}password (?P<secret>\S{4,})"),
    )
]

_KEY_OF = (
    "api|access|private|secret|service|role|supabase|encryption|signing|master|client|account|auth|app|admin|ssh|"
    "subscription|licen[sc]e|consumer|session|shared"
)
_PASS_OF = "db|database|sql|mysql|pg|postgres|redis|mongo|smtp|mail|email|imap|ftp|ldap|proxy|admin|root|user|key|store"
_KINDS: list[tuple[Kind, re.Pattern[str]]] = [
    ("password", re.compile(rf"(?i:pass(?:word|wd|phrase)s?|(?<!old)pwd|(?:{_PASS_OF})[_ .-]?pass)$|[A-Z]_PASS$")),
    ("key", re.compile(rf"(?i:(?:{_KEY_OF})[_ .-]?keys?|[_.-]secrets?)$|[a-z]Secrets?$")),
    ("cookie", re.compile(r"(?i:cookies?)$")),
    (
        "token",
        re.compile(r"(?i:secrets?|credentials?|authorization|auth|pass|token|(?:access|api|auth)_?tokens)$|[A-Z]_KEY$"),
    ),
]
_LAST_WORDS = "pass(?:word|wd|phrase)?s?|pwd|keys?|secrets?|credentials?|auth(?:orization)?|tokens?|cookies?"
_NAME_HINTS = ("pass", "pwd", "key", "secret", "credential", "auth", "token", "cookie")
_ALL_HINTS = [*_NAME_HINTS, *(hint for hints, _ in _SHAPES for hint in hints)]
_QUOTE = r"""\\{0,3}["']"""
_NAME_END = re.compile(
    rf"(?i)(?P<word>{_LAST_WORDS})(?:"
    rf"(?P<tag>>)"
    rf"""|{_QUOTE},?\s{{0,20}}(?:{_QUOTE})?value(?:{_QUOTE})?\s?[:=]\s?"""  # a name and a value, side by side
    rf"""|(?P<sign>[\\"'*`\]]{{0,4}}[ \t]{{0,20}}(?:=>|:=|[:=](?!=)|\|(?!\|))\**[ \t]{{0,20}})"""
    r"|(?P<space> (?:is:? )?))"
)
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token) ")
_QUOTED = re.compile(r"""(?P<open>\\{0,3}["'`])(?P<value>[^\s,)][^\n]{0,1000}?)(?<!\\)(?P=open)""")
_LIST = re.compile(r"\[[^\]]{0,4000}\]")
_ELEMENT = re.compile(r"\s{0,20}(?P<value>[^<\n]{1,1000}?)\s{0,20}</")
_BARE = re.compile(r"""(?:(?![&;,]\w+=)[^\s"'`\\<]){1,4000}""")
_COOKIES = re.compile(r"""[\w.-]{1,100}=[^\s"'\\][^\n"'\\]{0,8000}""")
_REFERENCE = re.compile(r"\$\{?[A-Za-z_]+\}?$|\$\(|\{+\s?[\w.]+\s?\}+$|%\(?\w*\)?[s%]$|<.*>$|[*xX.•]+$|\[REDACTED")
_CALL = re.compile(r"(?P<callee>[A-Za-z_][\w.]*)[(\[][^\n]*?[)\]]+(?![\w!@#$%^&*])")
_ATTRIBUTE = re.compile(r"[a-z_]\w*(?:\.[A-Za-z_]\w*)+")
_OBJECTS = ("self.", "this.", "os.", "process.", "config.", "cfg.", "settings.", "args.", "request.", "response.")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{8,}=*")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:[T ][\d:.+Z-]+)?")
_PLACEHOLDERS = {"string", "password", "required", "optional", "true", "false", "none", "null", "missing", "invalid"}


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind | None:
    return next((kind for kind, pattern in _KINDS if pattern.search(name[-30:])), None)


def is_plain_word(text: str) -> bool:
    return text.isalpha() and len(text) < 16 and text[1:].islower()


def looks_random(text: str) -> bool:
    if len(text) < 7 or " " in text or not text.isascii() or _DATE.fullmatch(text):
        return False
    if any(map(str.isdigit, text)):
        return any(map(str.isalpha, text)) or len(text) >= 16
    return len(text) >= 16 and not text[1:].islower() and not text.isupper()


def is_secret(kind: Kind, value: str) -> bool:
    """Whether this whole value, under a name of this kind, is a secret."""
    if _REFERENCE.match(value) or value.lower() in _PLACEHOLDERS:
        return False
    if kind == "token":
        token = without_scheme(value)
        return looks_random(token) or (token != value and bool(_BASE64.fullmatch(token)) and not is_plain_word(token))
    if kind == "cookie":
        return bool(_COOKIES.match(value)) or looks_random(value)
    if kind == "key":
        return len(value) >= 6 and not _DATE.fullmatch(value)
    return len(value) >= 4 and not value.startswith(("/home/", "/root", "/Users/", "/tmp"))  # as the shell's PWD


def without_scheme(value: str) -> str:
    scheme = _SCHEME.match(value)
    return value[scheme.end() :] if scheme else value


def may_hold_secret(text: str) -> bool:
    """A quick first look, which most texts fail."""
    lowered = text.lower()
    return any(hint in lowered for hint in _ALL_HINTS)


def find(text: str) -> list[Span]:
    lowered = text.lower()
    spans = [
        match.span(match.lastgroup or 0)
        for hints, shape in _SHAPES
        if any(hint in lowered for hint in hints)
        for match in shape.finditer(text)
        if not _REFERENCE.match(match[match.lastgroup or 0])
    ]
    if any(hint in lowered for hint in _NAME_HINTS):
        spans += _named_values(text)
    return spans


def _named_values(text: str) -> Iterator[Span]:
    done = 0
    for ending in _NAME_END.finditer(text):
        if ending.start() < done:
            continue
        name = text[max(0, ending.start() - 25) : ending.end("word")]
        kind = kind_of(name)
        if kind is None:
            continue
        for start, end in _values_after(ending, name, kind):
            done = end
            if is_secret(kind, text[start:end]):
                yield end - len(without_scheme(text[start:end])), end


def _values_after(ending: re.Match[str], name: str, kind: Kind) -> list[Span]:
    text = ending.string
    start = ending.end()
    if ending["tag"]:
        element = _ELEMENT.match(text, start)
        return [element.span("value")] if element and re.search(r"<[\w:.-]+$", name) else []
    is_flag = bool(re.search(r"--[\w-]+$", name))
    if ending["space"] == " " and not is_flag:
        return []
    listed = _LIST.match(text, start)
    if listed:
        return [item.span("value") for item in _QUOTED.finditer(text, start, listed.end())]
    quoted = _QUOTED.match(text, start)
    if quoted:
        return [quoted.span("value")]
    cookies = _COOKIES.match(text, start) if kind == "cookie" else None
    if cookies:
        return [cookies.span()]

    scheme = _SCHEME.match(text, start)
    bare = _BARE.match(text, scheme.end() if scheme else start)
    if bare is None:
        return []
    value = _trimmed(bare[0])
    # As in a .env file or a connection string. In code, `password=password` passes a variable on.
    is_setting = is_flag or (ending["sign"] == "=" and not ending["word"].islower())
    call = _CALL.match(text, start, start + 300)
    is_word_and_year = kind == "password" and re.fullmatch(r"[A-Za-z]+\(\d{2,}\)", value)
    if call and ("." in call["callee"] or not (is_setting or is_word_and_year or re.search(r"\d", call["callee"]))):
        return []
    if not is_setting and _ATTRIBUTE.fullmatch(value) and (value.startswith(_OBJECTS) or not looks_random(value)):
        return []
    # Otherwise it takes a digit or a sign to tell a secret from the next word of a sentence.
    if not (is_setting or scheme or (len(value) >= 6 and re.search(r"[\d!@#$%^&*+(]", value.rstrip("!*")))):
        return []
    return [(start, bare.start() + len(value))]


def _trimmed(value: str) -> str:
    """Without the punctuation of the text around it."""
    value = value.rstrip(".,;:|>")
    for opening, closing in ("()", "[]", "{}"):
        if opening not in value:
            value = value.rstrip(f"{closing}.,;")
    return value
