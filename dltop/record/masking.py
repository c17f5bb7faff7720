"""Takes out of the job's text what may be secret. There is a rule for each kind of text, and `gate` picks it.

A rule keeps what it knows the diagnosis to need, such as a file's name, and drops the rest, so it needs no list of
the tokens that there are. Text passes several times on its way, so a rule leaves its own result as it is.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable

from dltop.record import names
from dltop.record.names import CUT
from dltop.record.randomness import HASH, LONG_RUN, SHORTEST, looks_random

CONTEXT = 100  # how far back the words that say what a quotation is may lie

# In a sentence, a quote that a letter touches on its outer side is an apostrophe.
_QUOTED = re.compile(r"""(?<!\w)(b?(['"]))((?:(?!\2)[^\\]|\\.?|\2(?=\w))*)(\2?)""")
_LITERAL = re.compile(
    r"""#[^\n]*|(?P<opening>(?P<format>(?<!\w)[rR]?[fFtT][rR]?)?(?P<quote>'''|\"\"\"|'|"))"""
    # From Python 3.12 on, a field of an f-string may hold the string's own quote.
    r"""(?P<body>(?:(?(format)\{\{|(?!))|(?(format)\{[^{}\n]*\}|(?!))|\\.?|(?!(?P=quote)).)*)(?:(?P=quote))?""",
    re.DOTALL,
)
_PEM = re.compile(r"-----BEGIN.*?(-----END[A-Z ]*-*|\Z)", re.DOTALL)
_FAILED_COMMAND = re.compile(r"(Command ')(?:(.*)(' )(?=returned|died|timed out)|(.*))", re.DOTALL)  # it may be cut off
_BARE_HOST = r"(?:[a-z0-9-]{1,63}\.){1,8}(?:com|org|net|io|ai|dev)/"
_ADDRESS = re.compile(
    r"(?<![\w+.-])[A-Za-z][\w+.-]{0,15}://\S+|(?<=url: )/\S+|(?<=[\w/])\?[\w.%-]{1,64}=\S*"
    rf"|(?<![\w/@:.-]){_BARE_HOST}\S+"
)
_LOGIN = re.compile(r"(?<![\w.-])[\w.-]+[:/][^\s/@]{1,64}@(?=[\w.-]+[:(]|(?![\w.-]*\.[A-Za-z])[\w.-]+(?:\s|$))")
_MAIL = re.compile(r"(?<![\w.+%-])[\w.+%-]+?(?:@|%40)((?:[\w-]{1,63}\.){1,8}[A-Za-z]\w+)")
_WORD = re.compile(r"(?<![\w+/~@%:.-])[\w+/~@%:.-]*[\w+/]=*")
_OPTION = re.compile(r"--?[a-z][a-z_-]{0,30}=|--[a-z][a-z_-]{0,30}$|-[A-Za-z]|[A-Za-z_]{1,30}=|[|;&<>]+$")
_BARE = r"""(?!\.\.\.|b?['"]|[\s(\[{<=])\S*[^\s,;.)\]}>'"](?:\.\.\.)?"""  # a value with no quotes
# A colon also ends a clause, so only a word with a digit counts as a value there.
_PAIR = re.compile(
    rf"""(?<![\w/-])([\w-]+ ?= ?|--?[A-Za-z][\w-]* +(?!-)|[\w-]+['"]?: ?(?=[A-Za-z][A-Za-z_-]*\d[^\s/.:]*(?!\S)))"""
    rf"({_BARE})"
)
# As in `-pValue`, and a number in a dictionary that is too long for a count.
_JOINED_VALUE = re.compile(r"""((?<!\S)-[A-Za-z](?=\w{6})|['"]: (?=\d{8}))\w[^\s,}]*""")
_SECRET_KEY = rf"(?i:{names.SECRET_WORDS}|(?:api|access|private)[_ -]?key|(?<![a-z])(?:pw|pin)(?![\w-]))"
# What follows a word such as `password`: all of a header's value, or one word of a sentence.
_ANNOUNCED = re.compile(
    rf"""({_SECRET_KEY}[\w-]{{0,20}}(?<!Error)(?<!Exception)['"]?(?:: *| ?= ?))"""
    r"""(?![\s=]|b?['"])(?:\S*[^\s,;.)\]}'"](?: +(?=\w))?)+"""
    rf"|((?i:\b(?:password|passphrase|bearer)(?: is| was)? )(?!(?:authentication|for|is|was|not)\b)"
    rf"|(?i:\b(?:token|secret|api[ _]key)(?: is| was)? )(?=[A-Za-z]+\d)){_BARE}"
)
_AFTER_SECRET = re.compile(rf"""{_SECRET_KEY}[\w-]{{0,20}}['"]?(?: is| was)?[ :=,(]*$""")

_NAME = re.compile(r"[A-Za-z_<][\w.<>-]{0,79}")
_HARMLESS = re.compile(
    r"|\.\.\.|-?\d{1,3}(\.\d+){0,3}(\+\w{1,8})?|[\[(][-\d, ]*[\])]|True|False|None|-?inf|nan|torch\.\w+|cpu|cuda(:\d+)?"
    r"|[rwa]b?|RGBA?|utf-?8|u?(int|b?float)\d{0,2}|str|bytes|list|tuple|dict|NoneType|Tensor"
)
_AMOUNT = re.compile(r"-?\d[\d.,:/%()xe-]*(m?s|[KMGT]i?B)?")
_TELLING_KEY = re.compile(r"(?i)(?<![a-z])(host|dtype|optype|pytorch_\w+)=$")
# Python and torch put a name of the code after these.
_BEFORE_NAME = re.compile(
    r"(?i)(?:^|KeyError(?:: |\()|\b(?:attribute|named?|arguments?:?|parameter|variable|object|class|module|function"
    r"|method|key|field|column|type|pickle|state_dict:|implemented for) |[\w)\]]\[)$"
)
_BEFORE_MESSAGE = re.compile(r"(?:^\(?|(?:Error|Exception|Timeout|Disconnected)(?:: |\())$")
_BEFORE_PATH = re.compile(r"(?:\[Errno \d+\] [^:]*: |[Ff]ile )$")
_IN_A_COMMAND = re.compile(r" --?[A-Za-z]| .*://")
_BEFORE_KEY = re.compile(r"sample (\([^)]*)?$")
# The usual key, of short words and hashes. It is masked for each sample, so it gets a short cut.
_PLAIN_KEY = re.compile(r"(?:(?:s3|gs)://)?(?:(?:[A-Za-z0-9]{0,15}|[0-9a-f]{16,})(?:[_./-]|\Z))*")
_SUSPECT_PATH = re.compile(r"[:?@=%]|[A-Za-z0-9]{16}")
_LOCAL_PART = re.compile(r'"([^"]*)"(?=[,:)\]}]|$)|<[\w.]+ at 0x\w+>|(?:np|numpy)\.\w+|[-\d.e]+|\w+|.', re.DOTALL)


def path(text: str) -> str:
    """A file's path or URL. The name of a data file stays, however odd, and so does a hash that names a folder."""
    if not _SUSPECT_PATH.search(text):
        return text
    name = _without_mail(names.cleaned(text)) or CUT
    folder, slash, last = name.rpartition("/")
    head, tail = (folder + slash, last) if names.is_data_file(last) else (name, "")
    on_the_web = names.is_on_the_web(name)
    parts = (_without_tokens(part, hashes_stay=not on_the_web) for part in head.split("/"))
    return "/".join(parts) + tail


def code(text: str) -> str:
    """The name of a source file, a function or a class. Code can be compiled from a URL."""
    return path(text) if "://" in text else text


def key(text: str) -> str:
    """A sample's key stays if it is a file's name or a single word. Anything else is the data itself."""
    if _PLAIN_KEY.fullmatch(text):
        return text
    return path(text) if re.fullmatch(r"[\w./#|+-]*(:\d+)?", text) else _file(text) or CUT


def sample(text: str) -> str:
    """The description of a sample, in which each text is quoted."""
    return text if _PLAIN_KEY.fullmatch(text.strip("'")) else _QUOTED.sub(lambda q: q[1] + key(q[3]) + q[4], text)


def source(text: str) -> str:
    """Python code without comments, and without literals other than keys and data files. The lines stay in place."""

    def masked(found: re.Match[str]) -> str:
        if not found["quote"]:
            return ""
        body, before, after = found["body"], *_around(found)
        if "\n" in body:
            return "\n".join([f'"{CUT}"'] * (body.count("\n") + 1))
        if not _is_key(body, before, after):
            harmless = body if _HARMLESS.fullmatch(body) else _data_file(body)
            body = CUT if harmless is None or _AFTER_SECRET.search(before) else harmless
        return found["opening"] + body + found["quote"]

    return _LITERAL.sub(masked, text)


def source_line(text: str) -> str:
    line = re.sub(rf"({_SECRET_KEY}\w{{0,20}} ?= ?)\d{{4,}}", rf"\1{CUT}", source(text).rstrip())
    return LONG_RUN.sub(lambda run: CUT if looks_random(run[0]) else run[0], line)


def variable(text: str) -> str:
    """`name = value`, from py-spy. It does not escape quotes, so the value ends where it stops making sense."""
    name, equals, value = text.partition(" = ")
    if value.startswith('"'):
        return f'{name} = "{CUT if names.may_be_secret(name) else _file(value[1:-1]) or CUT}"'
    shown = name + equals
    for part in _LOCAL_PART.finditer(value):
        before, after = shown[-CONTEXT:], _around(part)[1]
        if names.may_be_secret(name) or (part[1] is None and not _is_structure(part[0])):
            return shown + CUT
        if part[1] is None:
            shown += CUT if part[0].isdigit() and _AFTER_SECRET.search(before) else part[0]
        elif _is_key(part[1], before, after):
            shown += part[0]
        else:
            shown += f'"{CUT if _AFTER_SECRET.search(before) else _file(part[1]) or CUT}"'
    return shown


def message(text: str) -> str:
    """Any text of the job's, such as an exception's. Its sentences, numbers and names stay, and its values go."""
    return _around_blocks(text, _lines)


def own_words(text: str) -> str:
    """What dltop wrote, with options and settings that must stay. An earlier release may have quoted the job in it."""

    def quotation(body: str, before: str, after: str) -> str:
        if _BEFORE_KEY.search(before):
            return key(body)
        return _quotation(body, before, after) if "{" in before or looks_random(body) else body

    def sentence(line: str) -> str:
        return _without_words(_requoted(_without_addresses(line), quotation), _without_tokens)

    return _around_blocks(text, sentence)


def _around_blocks(text: str, rule: Callable[[str], str]) -> str:
    """A key's block and a failed command may both have several lines. The rule is for the rest."""
    text = _PEM.sub(CUT, text)
    if not (found := _FAILED_COMMAND.search(text)):
        return rule(text)
    command = found[1] + _command(found[2] or found[4] or "") + (found[3] or "")
    return rule(text[: found.start()]) + command + rule(text[found.end() :])


def _lines(text: str) -> str:
    """An exception from a worker quotes its traceback, with lines of source."""
    lines, in_traceback = [], False
    for line in text.split("\n"):
        is_source = in_traceback and line.startswith("    ")
        in_traceback = is_source or line.startswith('  File "')
        lines.append(source_line(line) if is_source else _sentence(line))
    return "\n".join(lines)


def _sentence(line: str) -> str:
    line = _PAIR.sub(_pair, _requoted(_without_addresses(line), _quotation))
    line = _JOINED_VALUE.sub(rf"\1{CUT}", line)
    return _without_words(line, lambda word: CUT if looks_random(word) else word)


def _around(found: re.Match[str]) -> tuple[str, str]:
    """The text that leads up to it, and the character that follows."""
    start, end = found.span()
    return found.string[max(0, start - CONTEXT) : start], found.string[end : end + 1]


def _requoted(text: str, rule: Callable[[str, str, str], str]) -> str:
    return _QUOTED.sub(lambda found: found[1] + rule(found[3], *_around(found)) + found[4], text)


def _quotation(body: str, before: str, after: str) -> str:
    if _is_key(body, before, after):
        return body
    if _AFTER_SECRET.search(before):
        return CUT
    if _HARMLESS.fullmatch(body) or (_TELLING_KEY.search(before) and _NAME.fullmatch(body)):
        return body
    if _BEFORE_PATH.search(before) and "\\n" not in body:
        if _IN_A_COMMAND.search(body) or (" " in body and "/" not in body and not _file(body)):
            return _command(body)  # it was run without a shell, or is no path at all
        return path(body) if "/" in body or names.is_data_file(body) or not looks_random(body) else CUT
    if file := _file(body):
        return file
    if _BEFORE_MESSAGE.search(before) and " " in body and len(re.findall(r"['\"]", body)) <= 4:
        return _sentence(body.partition("\\")[0])  # an exception's own message, inside another's
    return body if _is_name(body) and _BEFORE_NAME.search(before) else CUT


def _pair(found: re.Match[str]) -> str:
    name, value = found.groups()
    is_call = re.match(r"[\w.]+\(\W", value)
    if is_call or _HARMLESS.fullmatch(value) or _AMOUNT.fullmatch(value) or _TELLING_KEY.search(name):
        return found[0]
    return name + (_file(value) or CUT)


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and not looks_random(text)


def _is_key(text: str, before: str, after: str) -> bool:
    """Of a dictionary, where it is written out or looked up."""
    place = {":": r"(^|[{,\n])\s*$", "]": r"[\w)\]]\[$"}.get(after)
    return bool(place and re.search(place, before)) and _is_name(text)


def _is_structure(part: str) -> bool:
    return part in "[](){},: " or bool(re.fullmatch(r"<.+>|(np|numpy)\.\w+|[-\d.e]+|True|False|None|inf|NaN", part))


def _file(text: str) -> str | None:
    """What may be shown of a text that is a path or a URL."""
    if re.fullmatch(r"(\.{0,2}|~)/[\w./-]*|[a-z][\w+]*://[\w.:@/-]+", text):
        return path(text) if "://" in text or not _is_base64(text) else None
    is_short = re.fullmatch(r"[\w./-]+( [\w(][\w./()-]*){0,2}", text) and "." in text[-12:]
    name = names.file_among([(names.OPENED if is_short else "", text)])
    return name and path(name)


def _data_file(text: str) -> str | None:
    return name if (name := _file(text)) and names.is_data_file(name) else None


def _is_base64(text: str) -> bool:
    """One in 64 begins with a slash, and has more of them by chance."""
    return not re.search(r"[._-]", text) and bool(re.search("[A-Z]", text)) and looks_random(text)


def _command(text: str) -> str:
    """As `subprocess` spells it. The programs, the names of the options and the data files stay."""
    is_list = text.startswith(("[", "("))
    words = [found[3] for found in _QUOTED.finditer(text)] if is_list else names.shell_words(text)
    kept, starts = [], True
    for before, word in zip(["", *words], words, strict=False):
        name = option[0] if (option := _OPTION.match(word)) else ""
        if starts and not name and re.fullmatch(r"[\w./+-]+", word):
            kept.append(path(word))
        else:
            file = None if names.may_be_secret(name or before) else _data_file(word[len(name) :])
            kept.append(name + (file or CUT * (word != name)))
        starts = word in ("|", "||", ";", "&&") or (starts and name.endswith("="))
    return str(kept) if is_list else " ".join(word if _OPTION.fullmatch(word) else shlex.quote(word) for word in kept)


def _without_addresses(text: str) -> str:
    def masked(found: re.Match[str]) -> str:
        address = found[0].rstrip("'\")]}>,.:")  # these belong to the sentence
        address += CUT * found[0].startswith(CUT, len(address))
        if address.startswith("/"):  # of a request
            return path(f"http://host{address}").removeprefix("http://host") + found[0][len(address) :]
        if re.match(_BARE_HOST, address):
            return path(f"http://{address}").removeprefix("http://") + found[0][len(address) :]
        return ("" if address.startswith("?") else path(address)) + found[0][len(address) :]

    text = _LOGIN.sub(f"{CUT}@", _ADDRESS.sub(masked, text))
    return _without_mail(_ANNOUNCED.sub(lambda found: (found[1] or found[2]) + CUT, text))


def _without_mail(text: str) -> str:
    def masked(found: re.Match[str]) -> str:
        domain, in_folder = found[1], _around(found)[0].endswith("/")
        if found[0].startswith(f"{CUT}@"):  # a login was here, and a host follows
            return found[0]
        if names.is_data_file(domain) and (domain[0].isdigit() or in_folder):
            return found[0] if domain.count(".") == 1 else f"{CUT}{domain[domain.rindex('.') :]}"  # as logo@2x.png
        return CUT

    return _MAIL.sub(masked, text) if "@" in text or "%40" in text else text


def _without_words(text: str, rule: Callable[[str], str]) -> str:
    def masked(found: re.Match[str]) -> str:
        word, before, after = found[0], *_around(found)
        is_quotation = re.search(r"""(?<!\w)b?(['"])\1$""", before[-3:] + after)  # and so it has been judged
        if len(word) < SHORTEST or is_quotation or word.startswith(("GPU-", "MIG-")):
            return word
        is_path = word.startswith(("/", "./", "../", "~/")) and not _is_base64(word)
        return path(word) if is_path or "://" in word or names.is_data_file(word.partition(":")[0]) else rule(word)

    return _WORD.sub(masked, text)


def _without_tokens(word: str, hashes_stay: bool = False) -> str:
    """Only a long run counts here, since hosts, folders and samples often have a short random part."""
    runs = (run for run in LONG_RUN.findall(word) if not (hashes_stay and HASH.fullmatch(run)))
    return CUT if any(map(looks_random, runs)) else word
