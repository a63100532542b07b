"""The base that keeps a component whole under any kind of subclass, plain or attrs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import MemberDescriptorType, NoneType
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from rlparts.validation import ValidationError, invalid

if TYPE_CHECKING:
    from rlparts.randomness import Seed


class UnknownAttributeError(ValidationError, AttributeError):
    """An assignment that would have had no effect."""


class Subclassable:
    """The base of components that have settings.

    Under every subclass, the fields that rlparts declares stay checked, a value in the class body
    is the new default, assigning `seed` reseeds, and pickles keep every attribute. Instances of
    rlparts's own classes also refuse attributes that they do not have.
    """

    _settled: ClassVar[bool]  # Whether `__new__` has prepared this very class.
    _has_base_to_start: ClassVar[bool]
    _redeclared: ClassVar[list[Any]]  # Our fields, where a subclass declares them again.
    _class_body: ClassVar[dict[str, Any]]  # The plain values in the body, before attrs read it.
    _class_defaults: ClassVar[dict[str, Any]] = {}  # Those of them that are defaults, by keyword.
    if TYPE_CHECKING:
        seed: Seed

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_class_body" not in vars(cls):  # attrs rebuilds a slotted class without these values.
            cls._class_body = {k: v for k, v in vars(cls).items() if not hasattr(v, "__get__")}

        def get_state(self: Any) -> Any:
            return super(cls, self).__getstate__()

        def set_state(self: Any, state: Any) -> None:
            super(cls, self).__setstate__(state)  # type: ignore[misc]

        # Unless a class has its own, `attrs.define` writes a pair that drops undeclared attributes.
        for name, method in (("__getstate__", get_state), ("__setstate__", set_state)):
            if name not in vars(cls):
                setattr(cls, name, method)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Each promise above is one pass over the class, made for its first instance. They cannot
        # be in `__init_subclass__`, which runs before attrs has read the class.
        if "_settled" not in vars(cls):
            _refuse_dataclass(cls)
            _check_assignments(cls)
            _honour_class_defaults(cls)
            _assemble_first(cls)
            cls._redeclared = _redeclared_fields(cls)
            cls._has_base_to_start = _has_base_to_start(cls)
            cls._settled = True
        return super().__new__(cls)

    def __attrs_pre_init__(self) -> None:
        """Start a base such as `torch.nn.Module`, unless the subclass's `__init__` already has."""
        if self._has_base_to_start and not vars(self):
            super().__init__()

    def __attrs_post_init__(self) -> None:
        self._assemble()

    def _assemble(self) -> None:
        """Build what depends on the fields. It runs even if a subclass's post-init skips ours."""
        for field in self._redeclared:
            object.__setattr__(self, field.name, field.converter(getattr(self, field.name)))

    def __getstate__(self) -> dict[str, Any]:
        slots = {
            name: getattr(self, name)
            for cls in type(self).__mro__
            for name, member in vars(cls).items()
            if isinstance(member, MemberDescriptorType) and hasattr(self, name)
        }
        return vars(self) | slots

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from an earlier release lacks the fields that were added since.
        added = {
            field.name: field.converter(field.default) if field.converter else field.default
            for field in _our_fields(type(self)).values()
            if field.init
            and field.name not in state
            and not _is_set(self, field.name)
            and _is_plain(field.default)
        }
        for name, value in (added | state).items():
            object.__setattr__(self, name, value)  # Frozen fields too.


def settings_of(instance: object) -> dict[str, Any]:
    """The plain attributes of `instance` that are named as the parameters of its constructor.

    If a parameter has no such attribute, it must have gone into the others, so all are given.
    """
    parameters = inspect.signature(type(instance)).parameters
    values = {name: getattr(instance, name) for name in parameters if hasattr(instance, name)}
    if len(values) < len(parameters):
        values |= getattr(instance, "__dict__", {})
    plain = {name: _without_numpy(value) for name, value in values.items()}
    return {name: value for name, value in plain.items() if _is_plain(value)}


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


def _fields(cls: type) -> dict[str, Any]:
    return attrs.fields_dict(cls) if attrs.has(cls) else {}


def _our_fields(cls: Any) -> dict[str, Any]:
    bases = filter(_is_ours, reversed(cls.__mro__))
    return {name: field for base in bases for name, field in _fields(base).items()}


def _redeclared_fields(cls: type) -> list[Any]:
    """attrs drops the converter of a field that a subclass declares again."""
    own = _fields(cls)
    return [
        field
        for name, field in _our_fields(cls).items()
        if field.converter and own.get(name, field).converter is not field.converter
    ]


def _has_base_to_start(cls: Any) -> bool:
    init = super(Subclassable, cls).__init__
    try:
        inspect.signature(init).bind(None)
    except (TypeError, ValueError):  # It needs arguments, so only the subclass can call it.
        return False
    return init is not object.__init__


def _refuse_dataclass(cls: type) -> None:
    """The `__init__` that `dataclass` writes knows nothing of our fields."""
    if dataclasses.is_dataclass(cls) and _our_fields(cls) and not hasattr(cls, "__post_init__"):
        remedy = "Use `@attrs.define`, or call `super().__init__` in a `__post_init__`."
        raise invalid(cls.__name__, "a plain or attrs subclass", "a dataclass", remedy)


def _check_assignments(cls: Any) -> None:
    fields, declared = _our_fields(cls), _fields(cls)
    inherited, other_base = cls.__setattr__, super(Subclassable, cls).__setattr__

    def assign(self: Any, name: str, value: Any) -> None:
        if name == "seed" and "rng" in fields:
            self.rng = value
        elif field := fields.get(name):
            if field.on_setattr is attrs.setters.frozen and _is_set(self, name):
                raise attrs.exceptions.FrozenAttributeError
            value = field.converter(value) if field.converter else value
        elif type(self) is cls and _is_ours(cls) and name[0] != "_" and not hasattr(self, name):
            raise _unknown_attribute(self, name)
        inherited(self, name, value)
        if other_base is not object.__setattr__ and name not in declared:
            other_base(self, name, value)  # attrs goes straight to `object`, past `nn.Module`.

    cls.__setattr__ = assign


def _is_set(instance: object, name: str) -> bool:
    in_slot = isinstance(getattr(type(instance), name, None), MemberDescriptorType)
    return hasattr(instance, name) if in_slot else name in vars(instance)


def _unknown_attribute(instance: object, name: str) -> UnknownAttributeError:
    kind = type(instance).__name__
    noun = kind[max(at for at, letter in enumerate(kind) if letter.isupper()) :].lower()
    public = [field for field in _fields(type(instance)) if field[0] != "_"]
    parts = [field for field in public if _has_setting(getattr(instance, field, None), name)]
    if parts:
        remedy = f"Did you mean `{noun}.{parts[0]}.{name}`?"
    else:
        remedy = f"Its settings are {', '.join(public) or 'all given when it is built'}."
    return UnknownAttributeError(f"{name}: {kind} has no such attribute. {remedy}")


def _has_setting(part: object, name: str) -> bool:
    return hasattr(part, name) and not callable(getattr(part, name))


def _honour_class_defaults(cls: Any) -> None:
    """Make `epsilon = 0.5` in a class body the default, which `__init__` would overwrite."""
    fields = [field for field in _fields(cls).values() if field.init]
    keywords = {name: field.alias for field in fields for name in (field.name, field.alias)}
    defaults: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        body = vars(base).get("_class_body", vars(base))  # A mixin has no such record.
        given = {keywords[name]: v for name, v in body.items() if name in keywords}
        defaults |= {name: v for name, v in given.items() if not hasattr(v, "__get__")}
        for field in vars(base).get("__attrs_attrs__", ()):
            if not field.inherited:  # Declared here, so attrs knows its default.
                defaults.pop(field.alias, None)
    cls._class_defaults = defaults
    if defaults:
        owner = next(base for base in cls.__mro__ if "__attrs_attrs__" in vars(base))
        name = "__attrs_init__" if "__attrs_init__" in vars(owner) else "__init__"
        if not hasattr(init := getattr(owner, name), "takes_class_defaults"):
            setattr(owner, name, _with_class_defaults(init))


def _with_class_defaults(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def with_defaults(self: Subclassable, *args: Any, **kwargs: Any) -> None:
        given = signature.bind_partial(self, *args, **kwargs).arguments
        missing = {name: v for name, v in self._class_defaults.items() if name not in given}
        init(self, *args, **missing, **kwargs)

    with_defaults.takes_class_defaults = True  # type: ignore[attr-defined]
    return with_defaults


def _assemble_first(cls: Any) -> None:
    post_init = cls.__attrs_post_init__
    if post_init is not Subclassable.__attrs_post_init__:

        def assemble_then_post_init(self: Subclassable) -> None:
            if type(self) is cls:
                self._assemble()
            post_init(self)

        cls.__attrs_post_init__ = assemble_then_post_init
