"""Finds the last number in a text, whether it is written plainly or in LaTeX."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus after a digit, a letter or a bracket is a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)\]-])-[$€£]?)?"
    rf"(?P<numerator>(?:{_UNSIGNED})(?:[eE][-+]?\d{{1,3}}(?!\d))?)"
    r"(?:/(?P<denominator>\d+))?"
)

# These patterns have bounded lengths, so that no reply can make the arithmetic slow.
_SHORT = r"-?(?:\d[\d,]{0,39}(?:\.\d{1,40})?|\.\d{1,40})"  # a number of bounded length
_ARGUMENT = rf"\s*(?:\{{\s*({_SHORT})\s*\}}|(\d))"  # an argument of \frac: a number in braces, or one digit
_EXPONENT = r"\^\s*(?:\{\s*([-+]?\d{1,3})\s*\}|([-+]?\d{1,3})(?!\d))"
_SPACE = r"(?:\\[,;:! ]|\\thinspace\s*|[~\u2009\u202f])"
_SIGN = r"(?:(?<![\w)\]}])(?<![\d)\]}] )(-) ?)?"
_STYLE = r"\\(?:text(?:bf|rm|it|normal)?|math(?:bf|rm|it)|boldsymbol|mbox|num)\s*"


def final_number(text: str) -> Fraction | None:
    """Return the value of the last number in the text, or None if there is none or it divides by zero."""
    for pattern, replacement in _LATEX_REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    last = matches[-1]
    numerator = _value(last["numerator"])
    denominator = _value(last["denominator"] or "1")
    if denominator == 0:
        return None
    if last["minus"]:
        numerator = -numerator
    return numerator / denominator


def _value(digits: str) -> Fraction:
    """Return the exact value of a decimal number, which may have commas between its thousands."""
    return Fraction(Decimal(digits.replace(",", "")))


def _plain_fraction(match: re.Match[str]) -> str:
    r"""Rewrite a fraction or a mixed number, such as -2\frac{1}{2}, as -5/2."""
    minus, whole, numerator_in_braces, numerator_digit, denominator_in_braces, denominator_digit = match.groups()
    numerator = _value(numerator_in_braces or numerator_digit)
    denominator = _value(denominator_in_braces or denominator_digit)
    if denominator == 0:
        return " 1/0"
    value = int(whole or 0) + numerator / denominator
    if minus:
        value = -value
    return f" {value}"


def _plain_power(match: re.Match[str]) -> str:
    """Rewrite a power, such as 2^{10}, as 1024."""
    digits, exponent_in_braces, bare_exponent = match.groups()
    base = _value(digits)
    if base == 0:
        return "0"
    exponent = int(exponent_in_braces or bare_exponent)
    return str(base**exponent)


def _plain_repeating_decimal(match: re.Match[str]) -> str:
    r"""Rewrite a repeating decimal, such as 0.1\overline{6}, as 1/6."""
    whole, fixed, period = match.groups()
    fixed_part = _value(f"{whole}.{fixed}0")
    repeating_part = Fraction(int(period), 10 ** len(period) - 1)
    return str(fixed_part + repeating_part / 10 ** len(fixed))


# Each pair is one of LaTeX's ways to write a number, and its plain form. They are applied in this order.
_LATEX_REPLACEMENTS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"−|\{-\}", "-"),
    (r"\\\$", "$"),
    (rf"{_STYLE}\{{\s*([-$\d.,]+)\s*\}}", r"\1"),  # \textbf{12}
    (rf"(?<=\d)(?:(?:,|\{{,\}}){_SPACE}|\{{,\}}|{_SPACE})(?=\d{{3}}(?!\d))", ","),  # 9{,}500 and 9\,500
    (r"(?<=\d)\{[.,]\}(?=\d)", "."),  # 3{,}14
    (rf"{_SPACE}|\\(?:approx|displaystyle|q?quad)", " "),
    (rf"(?<=\d)\s*(?:\\times|\\cdot|×)\s*10\s*{_EXPONENT}", r"e\1\2"),  # 1.5 \times 10^{3}
    (rf"(?<![\w.,])(\d{{1,4}}){_EXPONENT}", _plain_power),  # 2^{10}
    (r"(?<=[A-Za-z}])[\^_](?:\{-?\d+\}|\d)", ""),  # the digits of \text{cm}^2 and x_1 are not numbers
    (r"(?<![\d.])(\d{1,40})\.(\d{0,40})\\(?:overline|bar)\{(\d{1,40})\}", _plain_repeating_decimal),
    (rf"\{{\s*({_SHORT})\s*\\over\s*({_SHORT})\s*\}}", r"\\frac{\1}{\2}"),
    (rf"{_SIGN}(?:(?<![\d.])(\d{{1,40}}) ?)?\\(?:[dtcs]|nice)?frac{_ARGUMENT * 2}", _plain_fraction),
]
