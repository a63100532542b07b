"""The base that keeps a component whole under any kind of subclass, plain or attrs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from types import MemberDescriptorType, NoneType
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import numpy as np

from rlparts.saving import older_formats
from rlparts.validation import State, ValidationError, invalid

if TYPE_CHECKING:
    from rlparts.randomness import Seed


class UnknownAttributeError(ValidationError, AttributeError):
    """An assignment that would have had no effect."""


class Subclassable:
    """The base of components that have settings.

    Under every subclass, the fields that rlparts declares stay checked, a value in the class body
    is the new default, assigning `seed` reseeds, and pickles keep every attribute. Instances of
    rlparts's own classes also refuse attributes that they do not have.

    The private names of these classes end with an underscore, as `_lock_` does. That leaves every
    ordinary private name to subclasses.
    """

    _class_body_: ClassVar[State]  # The plain values in the body, before attrs read it.
    if TYPE_CHECKING:
        seed: Seed

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_class_body_" not in vars(cls):  # attrs rebuilds a slotted class without these values.
            cls._class_body_ = {k: v for k, v in vars(cls).items() if not hasattr(v, "__get__")}

        def get_state(self: Any) -> Any:
            return super(cls, self).__getstate__()

        def set_state(self: Any, state: Any) -> None:
            super(cls, self).__setstate__(state)  # type: ignore[misc]

        # Unless a class has its own, `attrs.define` writes a pair that drops undeclared attributes.
        for name, method in (("__getstate__", get_state), ("__setstate__", set_state)):
            if name not in vars(cls):
                setattr(cls, name, method)

    @classmethod
    def __attrs_init_subclass__(cls: Any) -> None:
        """Wrap the two methods that attrs has just written for `cls`. No other class changes."""
        name = "__attrs_init__" if "__attrs_init__" in vars(cls) else "__init__"
        setattr(cls, name, _wrap_init(cls, getattr(cls, name)))
        cls.__setattr__ = _wrap_setattr(cls, cls.__setattr__)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # The `__init__` that `dataclass` writes knows nothing of our fields.
        if dataclasses.is_dataclass(cls) and _our_fields(cls) and not hasattr(cls, "__post_init__"):
            remedy = "Use `@attrs.define`, or call `super().__init__` in a `__post_init__`."
            raise invalid(cls.__name__, "a plain or attrs subclass", "a dataclass", remedy)
        return super().__new__(cls)

    def __attrs_post_init__(self) -> None:
        """For subclasses to override. The component is whole by the time that it is called."""

    def _assemble_(self) -> None:
        """Build what depends on the fields."""

    def __getstate__(self) -> State:
        slots = {
            name: getattr(self, name)
            for cls in type(self).__mro__
            for name, member in vars(cls).items()
            if isinstance(member, MemberDescriptorType) and hasattr(self, name)
        }
        return vars(self) | slots

    def __setstate__(self, state: State) -> None:
        fields = _our_fields(type(self))
        added = {  # A pickle from an earlier release lacks the fields that were added since.
            name: field.converter(field.default) if field.converter else field.default
            for name, field in fields.items()
            if field.init and _is_plain(field.default) and name not in state
            if not _is_set(self, name)
        }
        for name, value in (added | older_formats.attributes(state, fields)).items():
            object.__setattr__(self, name, value)  # Frozen fields too.


def settings_of(instance: object) -> State:
    """The plain attributes of `instance` that are named as the parameters of its constructor.

    If a parameter has no such attribute, it must have gone into the others, so all are given.
    """
    parameters = inspect.signature(type(instance)).parameters
    values = {name: getattr(instance, name) for name in parameters if hasattr(instance, name)}
    if len(values) < len(parameters):
        values |= getattr(instance, "__dict__", {})
    plain = {name: _without_numpy(value) for name, value in values.items()}
    return {name: value for name, value in plain.items() if _is_plain(value)}


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    """Whether a user's function or method has a parameter of this name."""
    function = getattr(function, "__func__", function)
    if inspect.isfunction(function) and not hasattr(function, "__wrapped__"):
        code = function.__code__  # `signature` would take a fifth of a whole draw.
        return name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    try:
        return not isinstance(function, np.ufunc) and name in inspect.signature(function).parameters
    except ValueError:
        return False


def _without_numpy(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_without_numpy, value))
    if type(value) is dict:
        return {key: _without_numpy(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in (NoneType, bool, int, float, str, bytes)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("rlparts.")


def _our_fields(cls: Any) -> dict[str, Any]:
    """The fields that rlparts's own classes among the bases of `cls` declare, by name."""
    bases = filter(_is_ours, reversed(cls.__mro__))
    return {field.name: field for base in bases for field in getattr(base, "__attrs_attrs__", ())}


def _wrap_init(cls: Any, attrs_init: Callable[..., None]) -> Callable[..., None]:
    """Add the defaults in class bodies, our checks and `_assemble_` to attrs's `__init__`."""
    declared = attrs.fields_dict(cls)
    positional = [field.alias for field in declared.values() if field.init and not field.kw_only]
    redeclared = [  # attrs drops the converter of a field that a subclass declares again.
        field
        for name, field in _our_fields(cls).items()
        if field.converter and declared.get(name, field).converter is not field.converter
    ]

    @functools.wraps(attrs_init)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        for name, default in _class_defaults(self.__class__, cls).items():
            if name not in positional[: len(args)]:
                kwargs.setdefault(name, default)
        # Hide a subclass's post-init from attrs, since it has to wait until the component is whole.
        object.__setattr__(self, "__attrs_post_init__", lambda: None)
        attrs_init(self, *args, **kwargs)
        object.__delattr__(self, "__attrs_post_init__")
        for field in redeclared:
            object.__setattr__(self, field.name, field.converter(getattr(self, field.name)))
        self._assemble_()
        self.__attrs_post_init__()

    return init


def _wrap_setattr(cls: Any, inherited: Callable[..., None]) -> Callable[..., None]:
    """Add reseeding, our checks and the refusal of unknown names to attrs's `__setattr__`.

    attrs may run a converter again on what it gave here, so converters must accept their results.
    """
    fields = _our_fields(cls)
    declared = attrs.fields_dict(cls)

    def assign(self: Any, name: str, value: Any) -> None:
        if name == "seed" and "rng" in fields:
            self.rng = value
        elif name in fields:
            field = fields[name]
            if field.on_setattr and _is_set(self, name):
                value = field.on_setattr(self, field, value)
            value = field.converter(value) if field.converter else value
        elif type(self) is cls and _is_ours(cls) and name[0] != "_" and not hasattr(self, name):
            remedy = _suggest_attribute(self, name)
            raise UnknownAttributeError(f"{name}: {cls.__name__} has no such attribute. {remedy}")
        inherited(self, name, value)
        other_base = super(Subclassable, type(self)).__setattr__
        if other_base is not object.__setattr__ and name not in declared:
            other_base(self, name, value)  # attrs goes straight to `object`, past `nn.Module`.

    return assign


def _is_set(instance: object, name: str) -> bool:
    in_slot = isinstance(getattr(type(instance), name, None), MemberDescriptorType)
    return hasattr(instance, name) if in_slot else name in vars(instance)


def _suggest_attribute(instance: Any, name: str) -> str:
    """Point to the part of `instance` that has a setting of this name, or else list its own."""
    public = [field for field in attrs.fields_dict(type(instance)) if field[0] != "_"]
    for field in public:
        part = getattr(instance, field, None)
        if hasattr(part, name) and not callable(getattr(part, name)):
            last_word = re.findall("[A-Z][^A-Z]*", type(instance).__name__)[-1]
            return f"Did you mean `{last_word.lower()}.{field}.{name}`?"
    return f"Its settings are {', '.join(public) or 'all given when it is built'}."


@functools.lru_cache(64)
def _class_defaults(cls: Any, attrs_class: Any) -> State:
    """The values such as `epsilon = 0.5` in class bodies, by keyword of `attrs_class`."""
    fields = [field for field in attrs.fields(attrs_class) if field.init]
    keywords = {name: field.alias for field in fields for name in (field.name, field.alias)}
    defaults: State = {}
    for base in reversed(cls.__mro__):
        body = vars(base).get("_class_body_", vars(base))  # A mixin has no such record.
        for name, value in body.items():
            if name in keywords and not hasattr(value, "__get__"):
                defaults[keywords[name]] = value
        for field in vars(base).get("__attrs_attrs__", ()):
            if not field.inherited:  # Declared here, so attrs knows its default.
                defaults.pop(field.alias, None)
    return defaults
