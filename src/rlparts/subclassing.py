"""The base that keeps a component whole under any kind of subclass, plain or attrs."""

from __future__ import annotations

import functools
import inspect
from types import MemberDescriptorType
from typing import Any, ClassVar

import attrs


class Subclassable:
    """Keeps the checks of redeclared fields, and every attribute through pickle and deepcopy."""

    _fields_settled: ClassVar[bool]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("__getstate__", "__setstate__"):
            # `attrs.define` writes a pair that keeps the declared fields and drops the rest.
            if getattr(vars(cls).get(name), "__module__", "").startswith("attr."):
                delattr(cls, name)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Not in `__init_subclass__`, which runs before attrs has read the class.
        if "_fields_settled" not in vars(cls):
            _keep_checks(cls)
            _honour_class_defaults(cls)
            cls._fields_settled = True
        return super().__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        slots = {
            name: getattr(self, name)
            for cls in type(self).__mro__
            for name, member in vars(cls).items()
            if isinstance(member, MemberDescriptorType) and hasattr(self, name)
        }
        return vars(self) | slots

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)  # Frozen fields too.


def _keep_checks(cls: Any) -> None:
    """attrs drops the converter of a field that a subclass declares again."""
    own = {field.name: field for field in getattr(cls, "__attrs_attrs__", ())}
    for base in cls.__mro__:
        if base.__module__.startswith("rlparts."):
            for field in vars(base).get("__attrs_attrs__", ()):
                if field.converter and own[field.name].converter is not field.converter:
                    setattr(cls, field.name, _Checked(field))


def _honour_class_defaults(cls: Any) -> None:
    """Make a plain subclass's `epsilon = 0.5` the default, which `__init__` would overwrite."""
    aliases = {f.name: f.alias for f in getattr(cls, "__attrs_attrs__", ()) if f.init}
    defaults: dict[str, Any] = {}
    for kind in cls.__mro__:
        if "__init__" in vars(kind):
            break
        values = {aliases[name]: value for name, value in vars(kind).items() if name in aliases}
        defaults = {k: v for k, v in values.items() if not hasattr(v, "__set__")} | defaults
    if defaults:
        inherited = cls.__init__

        @functools.wraps(inherited)
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(inherited).bind_partial(self, *args, **kwargs).arguments
            inherited(
                self, *args, **{k: v for k, v in defaults.items() if k not in given}, **kwargs
            )

        cls.__init__ = init


class _Checked:
    """Checks writes to a field as its first declaration did. Reads find it in the instance."""

    def __init__(self, field: Any) -> None:
        self._field = field

    def __set__(self, instance: Any, value: Any) -> None:
        if self._field.on_setattr is attrs.setters.frozen and self._field.name in vars(instance):
            raise attrs.exceptions.FrozenAttributeError
        vars(instance)[self._field.name] = self._field.converter(value)
