"""The base that lets any kind of subclass keep its attributes through pickle and deepcopy."""

from types import MemberDescriptorType
from typing import Any


class Subclassable:
    """Copies every attribute, whether it lives in a slot or in the instance's dict."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("__getstate__", "__setstate__"):
            # `attrs.define` writes a pair that keeps the declared fields and drops the rest.
            if getattr(vars(cls).get(name), "__module__", "").startswith("attr."):
                delattr(cls, name)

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
