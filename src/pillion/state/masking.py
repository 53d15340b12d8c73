"""Keeps credentials out of what a run records."""

import re
from collections.abc import Iterable, Sequence

MASK = "***"

_SECRET_WORDS = {"password", "passwd", "pwd", "passphrase", "secret", "apikey", "credential", "credentials", "auth"}
_KEY_OWNERS = {"api", "access", "secret", "private", "auth", "account", "license", "wandb", "aws", "openai", "hf"}
_TEXT_TOKENS = {"pad", "eos", "bos", "unk", "mask", "sep", "cls", "start", "end", "stop", "special", "image", "per"}
_URL_USER = re.compile(r"(?<=://)[^/\s]{1,512}@")
_URL_QUERY = re.compile(r"(?i)([?&;][\w-]{0,64}(?:token|key|secret|password|sig|signature|credential|auth)=)[^&\s'\"]+")
_KNOWN_TOKENS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|gh[pousr]_[A-Za-z0-9]{16,}|github_pat_\w{16,}|glpat-[\w-]{16,}|sk-[\w-]{16,}"
    r"|xox[a-z]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)|(?<=Bearer )\S+"
)
_ASSIGNMENT = re.compile(r"^([+\- ](?:export )?\s*[\"']?([\w.-]{1,80})[\"']?\s*[=:]\s*)(\S[^\n(]*)$", re.MULTILINE)

_secrets: list[str] = []
"""Those that no pattern would find, longest first."""


def add_secrets(secrets: Iterable[str]) -> None:
    """Masks these very strings from now on, in all runs of this process."""
    _secrets[:] = sorted({*_secrets, *secrets}, key=len, reverse=True)


def mask_source(source: bytes) -> bytes:
    """Only what `add_secrets` was given: a pattern could hit code."""
    for secret in _secrets:
        source = source.replace(secret.encode(errors="backslashreplace"), MASK.encode())
    return source


def names_a_secret(name: str) -> bool:
    """True for `hf_token` and `db.password`, but not for `tokenizer`, `pad_token` or `sort_key`."""
    words = ["", "", *re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())]
    *_, before, last = words
    return (
        last in _SECRET_WORDS
        or (last == "key" and before in _KEY_OWNERS)
        or (last == "token" and before not in _TEXT_TOKENS)
    )


def mask_text(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return _KNOWN_TOKENS.sub(MASK, _URL_QUERY.sub(rf"\1{MASK}", _URL_USER.sub(f"{MASK}@", text)))


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    masked, hide_next = [], False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        secret = bool(re.fullmatch(r"[\w.+-]+", name)) and (names_a_secret(name) or name == "--key")
        if hide_next and not argument.startswith("--"):
            masked.append(MASK)
        else:
            masked.append(f"{name}={MASK}" if equals and secret else mask_text(argument))
        hide_next = secret and not equals and argument.startswith("-")
    return masked


def mask_diff(diff: str) -> str:
    """Also masks lines such as `+API_KEY=...` in a tracked settings file."""
    return _ASSIGNMENT.sub(lambda line: line[1] + MASK if names_a_secret(line[2]) else line[0], mask_text(diff))
