"""Access to third-party code: temporary patches, checks of private APIs, and optional imports."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any


@contextmanager
def patch_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Shadow the attribute `name` on the instance `target`, and restore its `__dict__` on exit.

    Assigning the old value would store a bound method on the instance, which breaks pickling
    and invalidates torch.compile's guards.
    """
    attributes = vars(target)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(original)


def require_attributes(target: object, *names: str) -> None:
    """Raise if a library's `target` lacks any of the private `names`, since patching one would have no effect."""
    for name in names:
        if not hasattr(target, name):
            owner = target if isinstance(target, type | ModuleType) else type(target)
            module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
            raise RuntimeError(
                f"This version of {module.partition('.')[0]} has no {owner.__name__}.{name}, which "
                "ppl_callbacks relies on. Upgrade ppl-callbacks, or downgrade to a version that has it."
            )


def import_optional(module: str, extra: str) -> Any:
    """Import and return `module`. If its package is missing, raise an error that names the `extra` to install."""
    package = module.partition(".")[0]
    if find_spec(package) is None:
        raise ImportError(
            f"{package} is not installed. It comes with the '{extra}' extra of ppl-callbacks: "
            f'run pip install ".[{extra}]" in a clone of the project.'
        )
    return import_module(module)
