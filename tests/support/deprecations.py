"""Fails a test on any deprecation that this project's code causes."""

import inspect
import re
import warnings
from contextlib import contextmanager
from pathlib import Path

_PROJECT_DIRECTORIES = "|".join(("ppl_callbacks", "tests", "benchmarks", "examples"))
_PROJECT_FILE = re.compile(rf"{re.escape(str(Path(__file__).parents[2]))}/({_PROJECT_DIRECTORIES})/")
PRINTED_DEPRECATION = re.compile(rf"{_PROJECT_FILE.pattern}\S+ (Deprecation|Future)Warning.*")


def _is_caused_by_project(filename):
    """Whether the warning names our file, or names the deprecated function itself and our file called that."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename != filename:
        frame = frame.f_back
    caller = frame and frame.f_back
    return bool(_PROJECT_FILE.match(filename) or (caller and _PROJECT_FILE.match(caller.f_code.co_filename)))


@contextmanager
def forbid_deprecations():
    """Record deprecation warnings and fail on exit. Raising them would not work: the library suppresses errors."""
    deprecations = []
    with warnings.catch_warnings():
        show_warning = warnings.showwarning

        def record_warning(message, category, filename, lineno, *rest):
            if not issubclass(category, DeprecationWarning | FutureWarning):
                show_warning(message, category, filename, lineno, *rest)
            elif _is_caused_by_project(filename):
                deprecations.append(f"{filename}:{lineno}: {message}")

        warnings.showwarning = record_warning
        for category in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("always", category)
        yield
    assert not deprecations, "\n".join(sorted(set(deprecations)))
