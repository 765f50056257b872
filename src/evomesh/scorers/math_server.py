"""The child process of `math_process`. It reads a comparison from each line, and answers `true` or `false`."""

import json
import math
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

try:
    import sympy
    from math_verify import LatexExtractionConfig, parse, verify
    from sympy.parsing import sympy_parser
except ImportError as error:
    print(error)
    raise

_NUMERAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_DECIMALS = 6


def evaluate_only_numerals() -> None:
    """Sympy passes any text that it is given for an expression to `eval`, and the LaTeX parser gives it numerals."""
    parse_expr = sympy_parser.parse_expr

    def parse_numeral(text: str, *arguments: Any, **options: Any) -> Any:
        if not _NUMERAL.fullmatch(text.strip()):
            raise ValueError(f"{text!r} is no numeral")
        return parse_expr(text, *arguments, **options)

    sympy_parser.parse_expr = parse_numeral


def parse_formula(formula: str) -> list[Any]:
    """Its expression if it has one, and its normalised text. Only as LaTeX: plain expressions would go to `eval`."""
    boxed = "\\boxed{" + " ".join(formula.split()) + "}"
    parsed: list[Any] = parse(
        f"$${boxed}$$",
        [LatexExtractionConfig(boxed_match_priority=0)],
        extraction_mode="first_match",  # or a formula that can't be read would be searched for a part that can
        parsing_timeout=None,
    )
    return parsed


def is_evaluated(expression: Any) -> bool:
    """A number, also as a fraction or in scientific notation."""
    if isinstance(expression, sympy.Equality):
        return is_evaluated(expression.rhs)
    if not isinstance(expression, sympy.Mul):
        return isinstance(expression, sympy.Number)
    powers = [factor for factor in expression.args if factor.is_Pow]
    others = [factor for factor in expression.args if not factor.is_Pow and factor != -1]
    scales = all(power.base.is_Number and (power.base == 10 or power.exp == -1) for power in powers)
    return scales and len(others) <= 1 and all(map(is_evaluated, others))


def rounding_decimals(right: Any) -> int:
    """Decimals are rounded before they are compared, which must not make all small numbers equal."""
    with suppress(TypeError, ValueError, OverflowError):
        return max(_DECIMALS, _DECIMALS - 2 - math.floor(math.log10(abs(float(right)))))
    return _DECIMALS


def compare(right: str, given: str, evaluated: bool) -> bool:
    gold = parse_formula(right)
    target = parse_formula(given)
    if not gold or not target:
        return False
    if evaluated and not is_evaluated(target[0]):
        return False
    return bool(verify(gold, target, float_rounding=rounding_decimals(gold[0]), timeout_seconds=None))


def main(cpu_seconds: float, memory_bytes: int) -> None:
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    # This signal ends the process, even in the middle of one huge multiplication.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    sympy.simplify(sympy.Symbol("x") + 1)  # it imports modules that evaluate texts of their own
    evaluate_only_numerals()
    verdicts = sys.stdout
    sys.stdout = sys.stderr  # what a library prints is no verdict
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        verdict = compare(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
