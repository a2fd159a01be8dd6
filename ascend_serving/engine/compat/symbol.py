"""A name in vLLM that we patch, that is private, or that differs between versions."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ascend_serving.engine.compat.versions import TESTED, is_before

_ABSENT = object()


class Symbol:
    """Its spellings, newest first. Each is `module:Class.name`, with the call that we rely on.

    `name(self, request, now=)` says that we pass one argument by position and one by keyword,
    so any other needs a default. With a last `...`, we pass on whatever else a caller gave.
    From the newest tested vLLM on, only the first spelling counts: an older one may linger with
    another meaning, and would hide that the first has gone.

    Every vLLM must have the name, or those `since` one release and `before` another, and only
    beside `with_package`. The others may lack it, and older ones may take another call. It is
    used wherever it is found.
    """

    def __init__(
        self,
        *spellings: str,
        since: str | None = None,
        before: str | None = None,
        with_package: str | None = None,
    ) -> None:
        self._texts = spellings
        self._since, self._before, self._package = since, before, with_package

    @functools.cached_property
    def _spellings(self) -> "list[_Spelling]":
        texts = self._texts if is_before(TESTED[-1]) else self._texts[:1]
        return [_Spelling(text) for text in texts]

    def _is_required(self) -> bool:
        return (
            (self._since is None or not is_before(self._since))
            and (self._before is None or is_before(self._before))
            and (self._package is None or find_spec(self._package) is not None)
        )

    def __str__(self) -> str:
        return str(self._found or self._spellings[0])

    @functools.cached_property
    def _found(self) -> "_Spelling | None":
        return next((spelling for spelling in self._spellings if spelling.fits()), None)

    @functools.cached_property
    def exists(self) -> bool:
        return self._found is not None

    @functools.cached_property
    def name(self) -> str:
        """The last part of the spelling that this vLLM has."""
        return (self._found or self._spellings[0]).name

    def only_taken(self, **keywords: Any) -> dict[str, Any]:
        """Those of the keywords that this vLLM's spelling lists."""
        call = (self._found and self._found.call) or ""
        return {name: value for name, value in keywords.items() if f"{name}=" in call}

    def problem(self) -> str | None:
        if self.exists or (self._since and is_before(self._since)):
            return None
        if changed := next((s for s in self._spellings if s.value() is not _ABSENT), None):
            return f"{changed} no longer takes ({changed.call})"
        return f"{self} is missing" if self._is_required() else None

    def get(self) -> Any:
        if self._found is None:
            raise ImportError(self.problem() or f"{self} is missing")
        return getattr(self._found.owner(), self.name)

    def read(self, owner: Any, otherwise: Any) -> Any:
        """This attribute of one object, or `otherwise` in a vLLM that has none."""
        return getattr(owner, self.name) if self.exists else otherwise

    def replace(self, value: Any) -> None:
        """Does nothing where the symbol is absent: the check refuses launches that need it."""
        if self._found:
            setattr(self._found.owner(), self.name, value)

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """Replace a function or method with `wrapper`, which gets the original first."""
        if self._found is None:
            return
        declared = inspect.getattr_static(self._found.owner(), self.name)
        original = getattr(declared, "__func__", declared)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        kind: Any = type(declared)
        self.replace(method if declared is original else kind(method))


class _Spelling:
    def __init__(self, text: str) -> None:
        place, has_call, call = text.removesuffix(")").partition("(")
        self.module, _, path = place.partition(":")
        *self.owners, self.name = path.split(".")
        self.call = call if has_call else None

    def __str__(self) -> str:
        return ".".join([self.module, *self.owners, self.name])

    def owner(self) -> Any:
        return functools.reduce(getattr, self.owners, import_module(self.module))

    def value(self) -> Any:
        try:
            owner = self.owner()
        except (ImportError, AttributeError):
            return _ABSENT
        if hasattr(owner, "__path__") and not hasattr(owner, self.name):
            with contextlib.suppress(ImportError):  # as `from package import module` does
                import_module(str(self))
        if not hasattr(owner, self.name):
            return None if _instances_have(owner, self.name) else _ABSENT
        declared = inspect.getattr_static(owner, self.name, None) or getattr(owner, self.name)
        return getattr(declared, "__func__", declared)

    def fits(self) -> bool:
        value = self.value()
        return value is not _ABSENT and (self.call is None or _accepts(value, self.call))


def _instances_have(owner: Any, name: str) -> bool:
    """A declared field, or an attribute that a constructor names."""
    for base in getattr(owner, "__mro__", ()):
        code = getattr(inspect.unwrap(base.__init__), "__code__", None)
        if name in vars(base).get("__annotations__", ()) or (code and name in code.co_names):
            return True
    return False


def _accepts(function: Any, call: str) -> bool:
    if not callable(function):
        return False
    words = call.replace(",", " ").split()
    positional = [word for word in words if word.isidentifier()]
    keywords = {word.removesuffix("="): None for word in words if word.endswith("=")}
    signature = inspect.signature(function)
    try:
        (signature.bind_partial if "..." in words else signature.bind)(*positional, **keywords)
    except TypeError:
        return False
    # A parameter that was inserted or moved would bind too, but to the wrong value.
    by_position = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    return all(ours == theirs for ours, theirs in zip(positional, by_position, strict=False))
