"""The part of a buffer that saves, restores, copies and pickles it."""

from __future__ import annotations

import copy
import copyreg
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

import numpy as np

from rlparts import randomness
from rlparts.replay import checkpoint, forking, pickling
from rlparts.replay.contents import Contents, Finish
from rlparts.replay.samplers import Prioritized, Sampler, Uniform
from rlparts.replay.spec import Spec, describe_entry
from rlparts.subclassing import Subclassable
from rlparts.validation import check_flag, invalid

# A copy has its own, so these travel apart from the other attributes, or not at all.
_NOT_ATTRIBUTES = ("_lock_", "_contents_", "scratch_dir")


class Persistent(Subclassable):
    """Gives `ReplayBuffer` its checkpoints and pickles."""

    # The fields that `_new_contents_` reads.
    _SHAPING_: ClassVar[tuple[str, ...]] = ("capacity", "sampler", "spec", "scratch_dir")
    if TYPE_CHECKING:
        capacity: int
        rng: np.random.Generator
        sampler: Sampler
        spec: Spec
        _lock_: Any
        _contents_: Any

    def save(self, path: checkpoint.Path, *, allow_pickle: bool = False) -> None:
        """Write one `.npz` file, which replaces the old one only once it is whole.

        Args:
            path: The file. Its folder must exist.
            allow_pickle: Whether objects that are not plain data may be pickled into it.

        Raises:
            ValidationError: If an object needs pickle, and that is not allowed.
            OSError: If the file cannot be written. The old one then stays.
        """
        allow_pickle = check_flag("allow_pickle", allow_pickle)
        with checkpoint.writing(path, allow_pickle) as write, self._lock_:
            state = {"settings": self._settings_(), "rng": randomness.to_state(self.rng)}
            write(state | self._small_state_() | {"storage": self._contents_.to_state()})

    def restore(self, path: checkpoint.Path, *, allow_pickle: bool = False) -> None:
        """Become the saved buffer: its rows, ids, priorities and counts.

        The random state is the file's too if this buffer was built with the saved one's seed, or
        with a `Generator`. Any other buffer keeps its own.

        Args:
            path: A file from `save`, of this release or an earlier one.
            allow_pickle: Whether pickled objects in it may be loaded, which can run code.

        Raises:
            ValidationError: If the file is damaged, or this buffer has other settings or too small
                a capacity for the saved rows. The buffer then stays as it was.
            OSError: If the file cannot be opened.
        """
        with self._lock_:
            with checkpoint.read(path, check_flag("allow_pickle", allow_pickle)) as state:
                state = self._upgraded_(state) if state["version"] == 1 else state
                checkpoint.check_settings(state, self._settings_())
                contents, rng = self._new_contents_(), randomness.from_state(state["rng"])
                rows = state["storage"]
                contents.load(contents.upgraded(rows) if state["version"] == 1 else rows)()
                small_state = self._checked_small_state_(state)
            before = [(part, Subclassable.__getstate__(part)) for part in (self, self.sampler)]
            try:
                self._contents_ = contents
                self._take_small_state_(small_state)
                self.rng = randomness.restored(self.rng, rng, any_seed=state["version"] == 1)
            except BaseException:
                for part, attributes in before:
                    Subclassable.__setstate__(part, attributes)
                raise

    def checkpoint_state(self) -> dict[str, Any]:
        """Override this and `restore_state` to save a subclass's own state, as plain data."""
        return {}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Take back what `checkpoint_state` gave. The rows are already in place."""
        if state and type(self).restore_state is Persistent.restore_state:
            remedy = "Restore it into the subclass that saved it."
            raise invalid("checkpoint", "no state of a subclass", repr(state)[:200], remedy)

    def _new_contents_(self) -> Contents:
        raise NotImplementedError

    def _settings_(self) -> dict[str, Any]:
        """What must be equal for a checkpoint to be restored."""
        return {
            "kind": "ReplayBuffer",
            "spec": {path: describe_entry(entry) for path, entry in self.spec.items()},
            "sampler": {"class": type(self.sampler).__name__, **self.sampler.settings()},
        }

    def _upgraded_(self, state: dict[str, Any]) -> dict[str, Any]:
        """Turn all but the contents of a checkpoint of format 1 into today's."""
        return state

    def _small_state_(self) -> dict[str, Any]:
        return {"sampler": self.sampler.checkpoint_state(), "subclass": self.checkpoint_state()}

    def _checked_small_state_(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Pick out what `_small_state_` gave. An error in here is the file's fault."""
        if type(self.sampler) in (Uniform, Prioritized):
            copy.copy(self.sampler).restore_state(state["sampler"])
        return {name: state[name] for name in ("sampler", "subclass")}

    def _take_small_state_(self, state: Mapping[str, Any]) -> None:
        self.sampler.restore_state(state["sampler"])
        self.restore_state(state["subclass"])

    # Pickles and copies

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in _NOT_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_storage" not in state or hasattr(self, "_contents_"):  # The rows have come first.
            super().__setstate__(state)
            return
        # Format 1 has the rows among the attributes, and a generator that knows nothing of workers.
        state = {name: value for name, value in state.items() if name != "_lock"}
        (version, rows), rng = state.pop("_storage"), state["rng"]
        checkpoint.check_version(version)
        if type(rng.bit_generator) is np.random.PCG64:
            origin = np.random.SeedSequence(rng.bit_generator.state["state"]["state"])
            state["rng"] = randomness.resumed(origin, rng.bit_generator.state)
        contents = self._start_empty_(
            state | {"scratch_dir": pickling.relocated(state["scratch_dir"])}
        )
        contents.load(contents.upgraded(rows))()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return copyreg.__newobj__, (type(self),), pickling.streamed_state(self)  # type: ignore[attr-defined]

    def __copy__(self) -> Any:
        return self._clone_(lambda value: value, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._clone_(lambda value: copy.deepcopy(value, memo), memo)

    def _clone_(self, copy_of: Callable[[Any], Any], memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = type(self).__new__(type(self))
        with self._lock_:
            fields, contents, attributes = self._snapshot_()
            fields, attributes = copy_of((fields, attributes))
            clone._start_loading_(fields, contents)()
        clone.__setstate__(attributes)
        return clone

    def _snapshot_(self) -> pickling.Snapshot:
        fields = {name: getattr(self, name) for name in self._SHAPING_}
        return pickling.Snapshot(fields, self._contents_.to_state(), self.__getstate__())

    def _start_loading_(self, fields: dict[str, Any], contents: dict[str, Any]) -> Finish:
        scratch_dir = pickling.relocated(fields["scratch_dir"])
        return self._start_empty_(fields | {"scratch_dir": scratch_dir}).load(contents)

    def _start_empty_(self, fields: dict[str, Any]) -> Contents:
        Subclassable.__setstate__(self, fields)
        self._lock_, self._contents_ = forking.new_lock(self), (contents := self._new_contents_())
        return contents
