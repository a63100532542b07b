"""Views in checkpoints: a class name and its settings."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from typing import Any, TypeAlias

from rlparts.episodes.views import View
from rlparts.validation import invalid

SavedView: TypeAlias = dict[str, Any] | None


def describe_view(view: View | None) -> SavedView:
    """Plain data that is equal for views that read alike."""
    return None if view is None else {"class": type(view).__name__, "settings": view.settings()}


def restored_view(own: View | None, first: SavedView, last: SavedView) -> View | None:
    """The view that a buffer gets from a checkpoint: the last one that the saved buffer had."""
    if _is_described(own, last):
        return own
    if not _is_described(own, first):
        remedy = "Build the buffer with that view, and assign another after `restore`."
        raise invalid("view", f"{_as_call(first)}, as in the checkpoint", repr(own), remedy)
    if last is None:
        return None
    try:
        kind = [kind for kind in _subclasses(View) if kind.__name__ == last["class"]][-1]
        return kind(**last["settings"])
    except (LookupError, TypeError) as error:
        expected = f"{_as_call(last)}, which the saved buffer had last"
        raise invalid("view", expected, repr(own), "Build the buffer with that view.") from error


def _is_described(view: View | None, saved: SavedView) -> bool:
    """Options that the view's class has gained since must be at their defaults."""
    if view is None or saved is None:
        return view is None and saved is None
    own, parameters = view.settings(), inspect.signature(type(view)).parameters
    defaults = {name: parameters[name].default for name in own.keys() & parameters.keys()}
    return saved["class"] == type(view).__name__ and bool(own == defaults | saved["settings"])


def upgraded(state: dict[str, Any]) -> dict[str, SavedView]:
    """Format 1 kept the first view's `repr`, and the last one's class and values."""
    last = state["current"] and repr(_view_class(state["current"][0])(*state["current"][1:]))
    return {"first": from_repr(state["first"]), "last": from_repr(last or "None")}


def from_repr(text: str) -> SavedView:
    call = ast.parse(text.replace("<locals>", "locals"), mode="eval").body
    if not isinstance(call, ast.Call):
        return None
    name = ast.unparse(call.func).rpartition(".")[2]
    settings = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return {"class": name, "settings": settings}


def _view_class(kind: Any) -> Any:
    if not issubclass(kind, View):
        raise ValueError(f"{kind.__name__} is no view")
    return kind


def _as_call(saved: SavedView) -> str:
    if saved is None:
        return "None"
    return f"{saved['class']}({', '.join(f'{k}={v!r}' for k, v in saved['settings'].items())})"


def _subclasses(kind: type[View]) -> Iterator[type[View]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _subclasses(child)
