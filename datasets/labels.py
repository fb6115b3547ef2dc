"""Labels from text: the names of classes, or numbers."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NUMBER = re.compile(r"[+-]?(\d++(\.\d*+)?|\.\d++)(e[+-]?\d{1,3})?")
_DIGITS = re.compile(r"[\s.,'()%$€£+-]*+\d[\d\s.,'()%$€£+-]*+")  # a number, however it is written
_CONTROL_CHARACTER = re.compile(r"[\0-\x1f\x7f-\x9f]")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_MISSING = re.compile(r"n/?a|nan|null|-|\?|#[a-z/0]+[!?]|#n/a")

_AS_NAMES = "If the labels are right as names of classes, pass label_type=str."


class BadLabel(Exception):
    def __init__(self, text: str, problem: str) -> None:
        super().__init__(f"the label {text!r:.80} {problem}")
        self.text = text


class Classes:
    def __init__(self, names: Iterable[object]) -> None:
        self.names = [str(name) for name in names]
        self.labels = {name: label for label, name in enumerate(self.names)}
        if isinstance(names, str | set | frozenset) or len(self.labels) < len(self.names):
            raise ValueError("classes must be a list of different names, such as another split's .classes.")
        self._composed = {composed(name): label for name, label in self.labels.items()}

    def find(self, name: str) -> int | None:
        return self.labels.get(name, self._composed.get(composed(name)))


def read_labels(
    texts: Sequence[str], kind: type | None, classes: Classes, decimal: str
) -> tuple[NDArray[Any], Classes]:
    """The value of each of some different texts, and their classes, if they are names.

    Without `kind` or `classes`, whatever could be a slip is refused: it would make a class of its own.
    """
    for text in texts:
        if not text or _CONTROL_CHARACTER.search(text):
            raise BadLabel(text, "has a control character or a line break." if text else "is empty.")
    if not classes.names:
        if kind in (int, float) or (kind is None and any(map(looks_numeric, texts))):
            return parse_numbers(texts, kind, decimal, _AS_NAMES), classes
        if kind is None:
            _check_names(texts)
        classes = Classes(sorted(set(map(composed, texts))))
    labels = [classes.find(text) for text in texts]
    if None in labels:
        raise BadLabel(texts[labels.index(None)], "is not among the given classes.")
    return np.array(labels), classes


def composed(text: str) -> str:
    """macOS spells é as two characters, and others as one."""
    return unicodedata.normalize("NFC", text)


def folded(text: str) -> str:
    """The same for texts that a reader would take for the same."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    if not plain.isascii():
        plain = "".join(letter for letter in plain if unicodedata.category(letter) != "Cf")
    return " ".join(plain.split())


def looks_numeric(text: str) -> bool:
    plain = folded(text)
    return bool(_NUMBER.fullmatch(plain) or _DIGITS.fullmatch(plain))


def is_missing_value(text: str) -> bool:
    return bool(_MISSING.fullmatch(folded(text)))


def parse_numbers(texts: Sequence[str], kind: type | None, decimal: str, advice: str) -> NDArray[Any]:
    """Parse `texts` as int64 if all are whole, or as float64. `advice` ends the error for other text."""
    to_decimal_point = str.maketrans(decimal + ".", "." + decimal)
    plain = {text: folded(text).translate(to_decimal_point) for text in texts}
    for text in texts:
        if not _NUMBER.fullmatch(plain[text]):
            hint = "Remove thousands separators. For a decimal comma, pass decimal=','. " * ("," in text)
            raise BadLabel(text, f"is not a plain number, like 12 or -1234{decimal}5. {hint}{advice}")
    pointed = [text for text in texts if "." in plain[text]]
    if not kind and decimal == "." and pointed and all(_GROUPED.fullmatch(plain[text]) for text in pointed):
        raise BadLabel(pointed[0], "may be thousands. Remove the point, or pass label_type=float.")
    values = np.array([float(text) for text in plain.values()])
    if not (is_finite := np.isfinite(values)).all():
        raise BadLabel(texts[is_finite.argmin()], f"is too large for float64. {advice}")
    whole = (values == values.round()) & (abs(values) < 2**53)
    if kind is float or (kind is None and (values != values.round()).any()):
        return values
    if not whole.all():
        raise BadLabel(texts[whole.argmin()], f"is not a whole number below 2**53. {advice}")
    return values.astype(np.int64)


def _check_names(texts: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for text in texts:
        if is_missing_value(text):
            raise BadLabel(text, f"marks a missing value. {_AS_NAMES}")
        if text.startswith('"') and text.count('"') == 1:
            raise BadLabel(text, f"has an unclosed quote. {_AS_NAMES}")
        other = seen.setdefault(folded(text).rstrip("."), text)
        if composed(other) != composed(text):
            raise BadLabel(text, f"is nearly {other!r:.80}. Spell them alike. {_AS_NAMES}")
