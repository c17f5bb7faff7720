"""Finds the name of a sample's file among texts that may also hold secrets. The hook and the viewer both use it.

Where a text can be read in two ways, it is read in the way that keeps less of it: a missing name costs the user a
minute, and a password in a bug report costs far more. What is found here still has to pass `gate`.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, pairwise

MAX_TEXT, MAX_NAME, MAX_WORDS, MAX_SPACES = 4096, 200, 128, 16
CUT = "..."
OPENED = "<opened>"  # stands for a variable where a text is known to name a file: the kernel or an open file says so
# How sure it is that a text names the sample, from the least.
NOTHING, KEY, BARE_URL, BARE_FILE, PATH, URL = range(6)

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,15}://)")
_QUERY = re.compile(r"\?|%3[Ff]")
_URL_QUERY = re.compile(r"[?#;&|]|%3[Ff]")
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[^:]*)(:\d{1,5})?")
SECRET_WORDS = r"secret|token(?!i[sz]|s)|passw|passphrase|pwd|credential|auth(?!or(?!i[sz]))|signature|cookie"
_SECRET_VARIABLE = re.compile(rf"(?i){SECRET_WORDS}|(api|access|private)_?key|proxy|header|webhook|dsn")
_SECRET_PAIR = re.compile(
    rf"(?i)(({SECRET_WORDS})[\w-]{{0,20}}|(?<![a-z])(sig|key|apikey|hmac|policy|j?session(id)?))[=:]"
)
_BASE64 = re.compile(
    r"(?=.*\d)(?=.*[a-z][A-Z])(?=.*[A-Z]{2})[A-Za-z0-9/]{20,}"
)  # a secret key, whose slashes are chance

_SUFFIX = re.compile(r"(?<=[^/\\])\.([A-Za-z][A-Za-z0-9]{0,10}|7z|3gp)$")
_DATA_SUFFIX = re.compile(
    r"(?i)jpe?g|png|bmp|gif|webp|tiff?|jp2|avif|heic|exr|p[gp]m|svs|ndpi|dcm|nii|nrrd|mh[ad]|fits|mp[34]|m4[av]|mkv"
    r"|avi|mov|webm|wav|flac|ogg|opus|tar|tgz|zip|gz|bz2|xz|zstd?|lz4|7z|np[yz]|pth?|pkl|pickle|safetensors|h5|hdf5?"
    r"|nc|zarr|mat|bin|dat|raw|l?mdb|rec|tfrecords?|mds|parquet|arrow|feather|avro|orc|[ct]sv|jsonl?|txt|xml|pdf|ply"
    r"|pcd|la[sz]|obj|glb"
)
_NOT_DATA = re.compile(r"(?i)\.(py[cio]?|so|sh|pem|crt|key|netrc|lock|log|sock)$|^/(proc|sys)/|^/dev/(?!shm/)")
# Knowing an object's name in one of these gives no right to it. The path of any other URL may be all that it takes.
_STORE = re.compile(r"(?i)(s3[an]?|gc?s|az|abfss?|wasbs?|oss|r2|hdfs|dbfs|hf|file|zip|tar)://")
_NOT_STORAGE = re.compile(r"(?i)(postgres|mysql|mongodb|redis|amqp|tcp|udp|socks|env)[\w+]*://")
_PATTERN = re.compile(r"[*{}<>$`\"]|%0\dd|%[sd](?![0-9A-Fa-f])")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash", "ksh")
# What follows one of these is never the input.
_OTHER_OPTION = re.compile(
    rf"(?i:-.*({SECRET_WORDS}|proxy|header|referer|user|config|cert|key|output).*)|-[Ho]|&?>[>&]?"
)


def file_among(texts: Iterable[tuple[str, str]]) -> str | None:
    """Of variables and their texts, innermost first, the likeliest path, URL or key, without any login or query."""
    rated = [_of_variable(variable, text) for variable, text in texts]
    folders = {name[: slash.start()] for _, name in rated for slash in re.finditer("/(?=.)", name)}
    return _shortened(_likeliest(each for each in rated if each[1].rstrip("/") not in folders)[1])


def file_in_command(words: Iterable[str]) -> str | None:
    """The same for a command line, which may be a shell's."""
    return _shortened(_of_command(list(words)[:MAX_WORDS])[1])


def may_be_secret(variable: str) -> bool:
    return _SECRET_VARIABLE.search(variable) is not None


def is_data_file(name: str) -> bool:
    return "." in name and _DATA_SUFFIX.fullmatch(name.rpartition(".")[2]) is not None


def is_on_the_web(name: str) -> bool:
    return any(not _STORE.match(scheme) for scheme in _SCHEME.findall(name))


def shell_words(script: str) -> list[str]:
    """With operators such as `|` as words, up to a quote that is not closed."""
    lexer, words = shlex.shlex(script[:MAX_TEXT], posix=True, punctuation_chars=True), []
    lexer.whitespace_split, lexer.commenters = True, ""
    with suppress(ValueError):
        for word in islice(lexer, MAX_WORDS):
            words.append(word)
    return words


def _likeliest(rated: Iterable[tuple[int, str]]) -> tuple[int, str]:
    return max(rated, key=lambda each: each[0], default=(NOTHING, ""))


def _shortened(name: str) -> str | None:
    return (name if len(name) <= MAX_NAME else CUT + name[len(CUT) - MAX_NAME :]) or None


def _of_variable(variable: str, text: str) -> tuple[int, str]:
    if not 0 < len(text) <= MAX_TEXT or may_be_secret(variable):
        return NOTHING, ""
    if text.startswith("pipe:"):  # WebDataset's way to give a command
        return _of_command(shell_words(text[len("pipe:") :]))
    rating, name = _rated(text, variable == OPENED)
    is_key = rating == NOTHING and variable == "__key__" and re.fullmatch(r"[\w/-]{1,64}", text)  # WebDataset's
    return (KEY, text) if is_key and not _BASE64.fullmatch(text) else (rating, name)


def _rated(text: str, is_a_file: bool) -> tuple[int, str]:
    """Unless it is known to be a file's, the text itself must look like that."""
    if not ("/" in text or "." in text) or text.count(" ") > MAX_SPACES:
        return NOTHING, ""
    if not text.isprintable() or text.startswith(("data:", "-", " ")):
        return NOTHING, ""
    name = cleaned(text)
    if not name or _PATTERN.search(name) or _NOT_DATA.search(name) or _NOT_STORAGE.match(name):
        return NOTHING, ""
    scheme = _SCHEME.search(name)
    path = name.rpartition("://")[2].partition("/")[2] if scheme and "::" not in name else name
    suffix = _SUFFIX.search(path)
    is_data = bool(suffix) and is_data_file(path)
    rooted = bool(re.match(r"/|\.\.?/|~/|[A-Za-z]:[\\/]|\\\\", name) or (scheme and " " not in name[: scheme.end()]))
    # A sentence may begin with a URL, or end with a file's name. A space is never part of a web address.
    if " " in text and not (is_data and (rooted or is_a_file) and not name.startswith("http") and ": " not in text):
        return NOTHING, ""
    if scheme:
        return (URL if suffix else BARE_URL, name) if path.strip("/") and rooted else (NOTHING, "")
    in_folder = "/" in name or "\\" in name
    if is_data or (suffix and in_folder and (rooted or is_a_file)):
        return PATH if in_folder else BARE_FILE, name
    is_key = is_a_file and "/" in name.strip("/") and re.fullmatch(r"[\w./-]+", name) and len(name) <= MAX_NAME
    return (KEY, name) if is_key and not _BASE64.fullmatch(name) else (NOTHING, "")


def cleaned(text: str) -> str:
    """Without logins, queries and a web path that names no data file. Nothing, if they cannot be told from the name.

    One text may hold several URLs, as in fsspec's `zip://a.jpg::s3://bucket/b.zip` and GDAL's `/vsicurl/https://...`.
    """
    head, *urls = _SCHEME.split(text)
    name, *query = _QUERY.split(head, 1)
    first = name.partition("/")[0]
    if query and "@" in query[0] and ":" in first:
        return ""
    if "@" in name and (":" in first or "@" in first) and "/" in name and not re.match(r"[A-Za-z]:[\\/]", name):
        name = name.rpartition("@")[2]  # a login with no scheme, as in scp's `user@host:path`
    elif ":" in first and ("=" in first or "@" in first):  # the options of a connection
        return ""
    for scheme, rest in () if query else zip(urls[::2], urls[1::2], strict=True):
        chained = "::" * rest.endswith("::")
        place, *query = _URL_QUERY.split(rest.removesuffix("::"), 1)
        authority = place.partition("/")[0]
        # A password may hold any of the characters that end a host's name, so it runs to the last @.
        if "@" in authority or (":" in authority and "@" in rest):
            if query and "@" in query[0]:
                return ""
            login, _, place = place.rpartition("@")
            place = f"{CUT}@{place}" if "/" in login else place
        if not _HOST.fullmatch(place.partition("/")[0]) and not re.match(r"[A-Za-z]:[\\/]", place):
            return ""
        if query and "/" not in place and "@" in query[0]:
            return ""
        host, _, path = place.partition("/")
        name += scheme + (place if not path or is_data_file(path) or _STORE.match(scheme) else f"{host}/{CUT}")
        if query and not chained:  # the URLs that follow are inside the query
            break
        name += chained
    return "/".join(CUT if _SECRET_PAIR.search(part) else part for part in name.split("/"))


def _of_command(words: list[str]) -> tuple[int, str]:
    if words and words[0].rpartition("/")[2] in _SHELLS:
        scripts = (word for option, word in pairwise(words) if re.fullmatch(r"-[a-z]*c", option))
        words = next(map(shell_words, scripts), words)
    rated = []
    for before, word in pairwise(words):
        option, equals, value = word.partition("=")
        if equals and re.fullmatch(r"--?[\w-]+|if", option):
            before, word = option, value
        if not _OTHER_OPTION.fullmatch(before[:64]) and before not in ("|", "||", ";", "&", "&&"):
            rated.append(_of_variable("", word) if not word.startswith("pipe:") else (NOTHING, ""))
    # The input comes before the output, so a later path does not beat an earlier bare name.
    return _likeliest((PATH if rating == BARE_FILE else rating, name) for rating, name in rated)
