"""The one filter that keeps credentials out of settings, since recordings and reports get passed around."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any

_MAX_DEPTH = 10
_HIDDEN = "***"
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These are looked for in a name without its separators, so that every spelling is found.
_SECRET_NAME = re.compile(
    r"password|passwd|passphrase|secret|credential|authorization|cookie|webhook|connectionstring"
    r"|(api|access|private|auth|account|license|encryption|signing)keys?(id|list)?$"
    r"|(access|auth|api|bearer|refresh|session)tokens?$"
)
_SECRET_LAST_WORDS = frozenset("pass pwd pw auth creds dsn pat jwt bearer sig signature".split())
# A text under any other name that ends in "token" or "key" is taken for a credential.
_VOCABULARY_TOKEN = re.compile(
    r"(pad|padding|eos|bos|eot|eod|sos|unk|unknown|oov|sep|cls|mask|blank|start|end|stop|special|image|video|audio"
    r"|delimiter|placeholder|initializer|class|prefix|suffix|middle|think|sentinel|lang|language|task|null|per)token$"
)
_DATA_KEY = re.compile(
    r"(text|label|image|audio|video|input|output|target|source|sort|metric|monitor|data|feature|column|field|group|id"
    r"|index|split|prompt|response|answer|question|caption|loss|score|model|state|dict|batch|cond|stage|primary|obs"
    r"|reward|mask|query|dim|param|weight|ema)s?key$|^key$"
)
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,30}://)(?:[^\s/]*@|[^\s/:@]*:(?![0-9]+/)\S*@)?([^\s?]*)(\?\S*)?")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(--[\w.-]{1,80} +(?!-)|[\w.-]{1,80}["']? *[=:] *)(?=((?:Bearer |Basic )?(?:"[^"]*"|'[^']*'|[^\s,;&)}]+)))"""  # noqa: E501
)
_SECRET_VALUE = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w+|glpat-[\w-]+|xox[abp]-[\w-]+"
    r"|(AKIA|ASIA)[A-Z0-9]{16}|hooks\.slack\.com/\S+|discord(app)?\.com/api/webhooks/\S+|Bearer [\w.~+/=-]{8,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
_LITERAL = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*)\1""")
_CODE_AND_COMMENT = re.compile(r"""((?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^#])*)(#?)(.*)""")
_LOGIN = re.compile(r"login|auth|connect", re.IGNORECASE)
# Long runs of letters and digits that keep changing between the two, as no word or model name does.
_RANDOM_KEY = re.compile(r"(?=(?:[A-Za-z+]*[0-9]+[A-Za-z+]){3})[A-Za-z0-9+]{20,}={0,2}")


def is_credential(name: str, value: object) -> bool:
    """Tells whether a setting may be a credential. A flag such as use_auth_token=True is not one."""
    if value is None or isinstance(value, bool):
        return False
    words = [word.lower() for word in _WORDS.findall(name)]
    joined = "".join(words)
    is_text = isinstance(value, str | bytes) and not re.fullmatch(r"[-+.0-9e]{1,9}|<.*>|\[.*\]", str(value))
    if _SECRET_NAME.search(joined) or (words and words[-1] in _SECRET_LAST_WORDS and (is_text or _is_nested(value))):
        return True
    if len(name.strip("- =:")) == 1:  # A flag such as -k doesn't say what it takes.
        return _RANDOM_KEY.fullmatch(str(value)) is not None
    if joined.endswith("token"):
        return is_text and not _VOCABULARY_TOKEN.search(joined)
    # A bare key may name a column, but not with a value this long.
    return joined.endswith("key") and is_text and not (_DATA_KEY.search(joined) and len(str(value)) < 24)


def _is_nested(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


def text_without_credentials(text: str) -> str:
    """Removes a URL's user, password and signed query, and masks the values assigned to credentials."""

    def url(match: re.Match[str]) -> str:
        return match[1] + match[2] + ("" if match[1].lower().startswith("http") else match[3] or "")

    text = _SECRET_VALUE.sub(_HIDDEN, _URL.sub(url, text))
    parts, position = [], 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() >= position and is_credential(assignment[1], assignment[2].strip("\"'")):
            parts += [text[position : assignment.end()], _HIDDEN]
            position = assignment.end(2)
    return "".join([*parts, text[position:]])


@lru_cache(maxsize=1024)  # Excerpts overlap, and each of a script's trainings keeps its own.
def code_without_credentials(line: str) -> str:
    """Masks a line's string literals if it names a credential, and any literal that looks like a random key."""
    code, hash_sign, comment = _CODE_AND_COMMENT.match(line).groups()  # type: ignore[union-attr]
    names = {name for name in re.findall(r"[\w.-]+", code) if is_credential(name, "x" * 8) or _LOGIN.search(name)}

    def literal(match: re.Match[str]) -> str:
        quote, text = match[1], match[2]
        is_the_name = text in names and code[match.end() :].lstrip().startswith(("]", ":", ")", ","))
        is_masked = _RANDOM_KEY.search(text) or (names and len(text) > 2 and not (is_the_name and text.isidentifier()))
        return f"{quote}{_HIDDEN if is_masked else text_without_credentials(text)}{quote}"

    code = _SECRET_VALUE.sub(_HIDDEN, _LITERAL.sub(literal, code))
    return _RANDOM_KEY.sub(_HIDDEN, code + hash_sign + text_without_credentials(comment))


def without_credentials(value: Any, depth: int = 0) -> Any:
    """Converts settings to plain values, dropping credentials. An object becomes its attributes, or else its text."""
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool | int | float):
        return value
    if depth > _MAX_DEPTH:
        return _HIDDEN
    if (mapping := _as_mapping(value, is_outermost=not depth)) is not None:
        # Kubernetes and SageMaker list settings as pairs of a name and a value.
        pair = {str(key).lower(): item for key, item in mapping.items()} if len(mapping) == 2 else {}
        named = str(pair.get("name", pair.get("key"))) if "value" in pair else ""
        return {
            text_without_credentials(str(key)): without_credentials(item, depth + 1)
            for key, item in mapping.items()
            if not is_credential(named if named and str(key).lower() == "value" else str(key), item)
        }
    if isinstance(value, Sequence | set) and not isinstance(value, str | bytes):
        items = list(value)
        return [
            _HIDDEN if _follows_credential_name(items, index) else without_credentials(item, depth + 1)
            for index, item in enumerate(items)
        ]
    if type(value).__module__ == "numpy" and not value.ndim:
        return without_credentials(value.item(), depth + 1)
    return text_without_credentials(value if isinstance(value, str) else str(value)[:2000])


def _follows_credential_name(items: Sequence[Any], index: int) -> bool:
    """Tells whether the item before this one names a credential, as on a command line."""
    name = items[index - 1] if index else None
    return isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) is not None and is_credential(name, items[index])


def _as_mapping(value: Any, is_outermost: bool) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, str | bytes | Sequence | set):
        return None
    if is_outermost and hasattr(value, "to_dict"):
        return dict(value.to_dict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    is_namespace = is_outermost or type(value).__name__.endswith("Namespace")
    return vars(value) if is_namespace and hasattr(value, "__dict__") else None


def settings_in_arguments(words: Sequence[str]) -> dict[str, Any]:
    """Parses a script's arguments into settings, since they tell its runs apart."""
    values: dict[str, list[str]] = {}
    key = "arguments"
    for index, word in enumerate(words):
        named = re.fullmatch(r"--?([A-Za-z][\w.-]*)(?:=(.*))?|\+*([A-Za-z][\w.]*)=(.*)", word, re.DOTALL)
        # A credential may itself look like an option or an assignment, as base64 does.
        is_value = _follows_credential_name(words, index) and not word.startswith("--")
        if is_value and not words[index - 1].startswith("-"):
            word = _HIDDEN
        elif named and not is_value:
            key, word = named[1] or named[3], named[2] or named[4] or ""
        values.setdefault(key, []).append(word)
    return dict(without_credentials({key: " ".join(parts).strip() or True for key, parts in values.items()}))
