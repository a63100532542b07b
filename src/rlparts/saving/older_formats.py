"""Turns what formats 1 and 2 saved into today's states. tests/saved/ has a file for each case.

Checkpoints and pickles of both open whole, and saving again writes version 3, which
docs/architecture.md describes. Version 2 lacks `rollout` and `abandoned`. Version 1 also differs:

- In place of `priorities/values` it has `priorities/masses`, which holds `priority ** alpha`, as
  does `highest`.
- Its only `links/` members are `links/gaps`, the id of each step's successor less its own id, or 0;
  and `links/heads`, for each stream the newest id of its open episode, or a negative number.
- It has `frames/pages` and `frames/numbers`, for its one stack.
- Its `view` holds the `repr` of the `first` view, and the class and values of the `current` one.
- It lacks `sizes`, `draws`, `widest_batch`, `whole_episodes`, `lineage` and `trust_flags`.
- Its `settings` also hold the `capacity`, which is now ignored.

Version 1 did not record streams, places or draws. So its steps count their place from their
episode's oldest stored step, and a window with `across_episodes` stops at the end of each of its
finished episodes. The count of drawn rows starts at 0. It restores into a buffer with or without
`trust_flags`. It names no seed, so any seeded buffer takes its random state.
"""

import ast
import heapq
import importlib
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rlparts import randomness
from rlparts.nest import attribute_names
from rlparts.saving.state import Rows, check_version
from rlparts.validation import Array, Shape, State, check_count

# By package, the modules that old pickles name, and where their contents are now.
_MOVED = {
    "rlparts.replay": {
        "batch": "replay.contents",
        "columns.compact": "replay.columns",
        "encoding": "saving.state",
        "pickling": "saving.older_formats",
    },
    "rlparts.search": dict.fromkeys(
        ("rule", "puct", "gumbel", "selection", "forest", "states"), "search.saving"
    ),
    "rlparts.integrations.gymnasium": {
        "autoreset": "saving.older_formats",
        "single": "integrations.gymnasium.recorder",
    },
    "rlparts.integrations.sb3": {
        "settings": "saving.older_formats",
        "view": "integrations.sb3.buffer",
    },
}


def map_moved_modules(package: str) -> None:
    """Let `pickle` import the old modules of this package."""
    for old, new in _MOVED[package].items():
        sys.modules[f"{package}.{old}"] = importlib.import_module(f"rlparts.{new}")


def attributes(state: State, names: Iterable[str]) -> State:
    """Add to the private `names` in a pickled state the last underscore that they used to lack."""
    renamed = {name[:-1]: name for name in names if name.endswith("_") and name not in state}
    return {renamed.get(name, name): value for name, value in state.items()}


# Pickles of format 2 name these four, in `rlparts.replay.pickling`.


class Arrival(list[None]):
    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer

    def start(self, version: int, fields: Any, outline: Any, attributes: Any) -> None:
        self.receive = self.buffer._receive_(version, fields, outline)
        self.attributes = attributes


class Place(NamedTuple):
    number: int
    shape: Shape
    dtype: str


def deliver(arrival: Arrival, *piece: Any) -> None:
    arrival.receive(*piece)


def finish(arrival: Arrival) -> Any:
    arrival.receive()
    return arrival.attributes


# Pickled recorders of format 2 name these two, in `rlparts.integrations.gymnasium.autoreset`.
FinalObsCopier = ResetWatch = SimpleNamespace


def recorder(state: State) -> tuple[State, bool]:
    """Return a pickled recorder's attributes, and whether those are all. Format 1 had fewer."""
    state = dict(state)
    if "_ended" in state:  # A vector recorder of format 1.
        ended = state.pop("_ended")
        state["_pending"] = ended.copy()
        state["_waiting"] = ended if ended.any() else None
    if "_watch" in state:  # One of format 2.
        watch = state.pop("_watch")
        state["_pending"] = watch.pending if watch else np.zeros_like(state["_flagged"])
        state["_needs_copiers"] = state.pop("_looks_inside") and not watch
        state["_copiers"] = []
        state.pop("_may_overwrite", None)
    return state, "_process" in state


class Seeding(NamedTuple):
    """Pickled SB3 buffers of format 2 name this, in `rlparts.integrations.sb3.settings`."""

    own: bool
    seed: int | None = None


def sb3_buffer(state: State) -> tuple[State, bool]:
    """Return a pickled SB3 buffer's attributes, and whether it is too old to name its seed."""
    if "has_own_seed" in state:
        return state, False
    state = dict(state)
    seeding = state.pop("seeding", None)
    return state | {"has_own_seed": seeding is not None and seeding.own}, seeding is None


def minari_notes(dataset: Any) -> dict[int, bool]:
    """Return whether each episode ended without a flag, as format 2 said in the metadata."""
    if not dataset.storage.metadata.get("exported_by_rlparts"):
        return {}
    notes = dataset.storage.get_episode_metadata(dataset.episode_indices)
    return {int(note["id"]): "ended_without_a_flag" in note for note in notes}


def mixture_dtypes(saved: Any) -> Any:
    """Format 2 pickled a mixture's whole `Joiner`, and not just its dtypes."""
    return saved if isinstance(saved, dict) else saved._dtypes


def pickled_buffer(state: State) -> tuple[State, State]:
    """Return the attributes and the contents' state in a pickle of format 1."""
    state = dict(state)
    version, contents = state.pop("_storage")
    check_version(version)
    state.pop("_lock", None)
    bits = state["rng"].bit_generator
    if type(bits) is np.random.PCG64:  # Its seed is not known, but workers' streams need one.
        lineage = {"entropy": bits.state["state"]["state"], "key": (), "children": 0}
        state["rng"] = randomness.from_state({**bits.state, "lineage": lineage})
    if "_first_view" in state:
        state["_first_view"] = _view_from_repr(state["_first_view"])
    return state, contents


def checkpoint_header(state: State, buffer: Any) -> State:
    """Upgrade all of a checkpoint but its contents."""
    settings = state["settings"]
    if state["version"] > 1 or settings["kind"] != "EpisodeBuffer":
        return state
    # Format 1 had one `Frames` at most, and its users may now want `trust_flags`.
    frames = [settings["frames"]] if settings["frames"] else []
    settings = settings | {"frames": frames, "trust_flags": getattr(buffer, "trust_flags", None)}
    views = {"first": _view_from_repr(state["view"]["first"]), "last": None}
    if state["view"]["current"]:
        kind, *values = state["view"]["current"]
        arguments = zip(attribute_names(kind) or (), values, strict=False)
        views["last"] = {"class": kind.__name__, "settings": dict(arguments)}
    return state | {"settings": settings, "view": views}


def _view_from_repr(text: str) -> State | None:
    call = ast.parse(text.replace("<locals>", "locals"), mode="eval").body
    if not isinstance(call, ast.Call):
        return None
    settings = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return {"class": ast.unparse(call.func).rpartition(".")[2], "settings": settings}


def contents(version: int, state: State, buffer: Any) -> State:
    """Upgrade the state of a buffer's contents."""
    check_version(version)
    state = {"rollout": -1, "abandoned": [], **state}  # Format 3 added these.
    if version > 1:
        return state
    state |= {"sizes": {}, "draws": {"drawn": 0, "ages": 0}}
    if buffer.sampler.prioritization:
        state["priorities"] = _priorities(state["priorities"], buffer.sampler.prioritization.alpha)
    if "links" in state:
        frames = buffer.frames[0] if isinstance(buffer.frames, tuple) else buffer.frames
        state["frames"] = {frames.path_in("obs"): state["frames"]} if frames else {}
        state["links"] = _links(state["links"], state["next_id"], state["count"])
        state |= {"widest_batch": 0, "whole_episodes": {"stream": -1, "head": -1}}
    return state


def _priorities(state: State, alpha: float) -> State:
    """Format 1 kept `priority ** alpha`."""

    def to_priorities(masses: Array) -> Array:
        with np.errstate(all="ignore"):  # The result is checked like any other.
            return np.where(masses < 0, -1, masses ** (1 / (alpha or 1)))

    highest = to_priorities(np.array(state["highest"], float)).item()
    return {"highest": highest, "values": state["masses"].map(to_priorities)}


def _links(state: State, next_id: int, count: int) -> dict[str, Rows]:
    """Format 1 kept each step's distance to its successor, and the heads of open episodes.

    Each episode gets a stream that no other is on at the time, and no next episode.
    """
    first_id = check_count("next_id", next_id, 0) - check_count("count", count, 0, next_id)
    gaps = state["gaps"].to_vector(np.int64, count)
    heads = state["heads"].to_vector(np.int64, 2**21 + 1) - first_id
    steps = np.arange(len(gaps))
    if len(gaps) != count or ((gaps < 0) | (gaps >= count - steps)).any() or (heads >= count).any():
        raise ValueError("a link leads to no stored step")
    ends = steps + gaps
    relations = np.zeros(count, np.uint8)
    relations[ends[gaps > 0]] = 3  # The code for a step that continues its episode.
    if np.count_nonzero(relations) != np.count_nonzero(gaps):
        raise ValueError("two steps have one successor")
    while not np.array_equal(ends[ends], ends):
        ends = ends[ends]

    stream_by_end = np.full(count, -1, np.int32)
    stream_by_end[heads[heads >= 0]] = np.flatnonzero(heads >= 0)
    busy: list[tuple[int, int]] = []  # The last step of an episode, and its stream.
    for start in np.flatnonzero((relations == 0) & (stream_by_end[ends] < 0)).tolist():
        reusable = busy and busy[0][0] < start
        stream = heapq.heappop(busy)[1] if reusable else len(heads) + len(busy)
        stream_by_end[ends[start]] = stream
        heapq.heappush(busy, (ends.item(start), stream))
    heads = np.append(np.where(heads >= 0, heads + first_id, -1), np.full(len(busy), -1))
    arrays = {
        "streams": stream_by_end[ends],
        "relations": relations,
        "places": np.zeros(count, np.int64),
        "heads": heads,
        "next_places": np.where(heads >= 0, 1, 0),
    }
    return {name: Rows.of([array]) for name, array in arrays.items()}
