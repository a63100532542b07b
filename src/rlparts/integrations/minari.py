"""Minari data sets, into an `EpisodeBuffer` and out of one."""

import itertools
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlparts import EpisodeBuffer, Step, View
from rlparts.nest import Node, batch_kind, join, keys_of, map_leaves, values_of
from rlparts.saving import older_formats
from rlparts.validation import (
    Array,
    as_array,
    as_mask,
    check_choice,
    check_flag,
    check_instance,
    check_shape,
    describe,
    import_extra,
    invalid,
)

minari: Any = import_extra("minari", "minari")
tqdm: Any = import_extra("tqdm", "minari")
# ruff: noqa: E402
import gymnasium as gym

Space = gym.Space[Any]

_LARGE = 100_000  # Steps. A smaller data set gets its progress bar only if it turns out slow.
_FORMATS = "hdf5", "arrow", "parquet"
# In the infos of each exported episode, since `combine_datasets` copies those and no metadata.
_UNFLAGGED = "rlparts_ended_without_a_flag"
_TUPLE_KEY = "_index_"  # How Minari names the parts of a tuple.
# Arrow and Parquet can read back, and combine, only infos that are numbers with a second axis.
_NUMBERS_KEY, _TEXT_KEY = "_numbers_", "_utf8_"
_PADDING = b"\xff"  # No UTF-8 holds it.


def load(
    dataset: Any, buffer: EpisodeBuffer, *, infos: bool = False, progress: bool | None = None
) -> int:
    """Append each episode of a Minari data set to `buffer`. Open episodes there stay open.

    Args:
        dataset: A `MinariDataset`, or the id of a local one. Nothing is downloaded.
        buffer: Where the steps go.
        infos: Store the info that each step returned as its `extras`. Without this, the only
            extras are those that `export` wrote.
        progress: Whether to show a progress bar. By default there is one for 100,000 steps or
            more, or after two seconds.

    Returns:
        The number of steps that were read.

    Raises:
        ValidationError: The data set has more steps than `buffer` can hold, or the buffer refuses
            an episode. The episodes before that one stay stored.
    """
    check_instance("buffer", buffer, EpisodeBuffer)
    infos = check_flag("infos", infos)
    dataset = minari.load_dataset(dataset) if isinstance(dataset, str) else dataset
    total = int(check_instance("dataset", dataset, minari.MinariDataset).total_steps)
    if total > buffer.capacity:
        remedy = "Raise it, or choose episodes with `dataset.filter_episodes`."
        raise invalid(
            "capacity", f"room for the data set's {total} steps", str(buffer.capacity), remedy
        )
    old_notes = older_formats.minari_notes(dataset)
    with _progress_bar(f"Loading {dataset.id}", total, progress) as bar:
        for episode in dataset.iterate_episodes():
            found = dict(episode.infos or {})
            # None unless `export` wrote this episode.
            unflagged = found.pop(_UNFLAGGED, old_notes.get(episode.id))
            extras = None
            if infos:
                extras = found or None
            elif unflagged is not None:
                extras = found.get("extras")
            _append(buffer, episode, _from_infos(extras, len(episode)), bool(np.any(unflagged)))
            bar.update(len(episode))
    return total


def _append(buffer: EpisodeBuffer, episode: Any, extras: Any, unflagged: bool) -> None:
    """Append one of Minari's episodes. If `unflagged`, its truncation was added by `export`."""
    terminated = as_mask("terminations", episode.terminations)
    truncated = as_mask("truncations", episode.truncations)
    if unflagged:
        truncated = np.zeros_like(truncated)
    # A flag before the last step ends an episode, as it would in `append`.
    stops = np.flatnonzero((terminated | truncated)[:-1]) + 1
    for start, stop in itertools.pairwise([0, *stops.tolist(), len(episode)]):
        ids = buffer.append_episode(
            _entries(episode.observations, start, stop + 1),
            _entries(episode.actions, start, stop),
            episode.rewards[start:stop],
            terminated=terminated[stop - 1],
            extras=_entries(extras, start, stop),
        )
        # `append_episode` sets one flag or the other, but a last step can have both or neither.
        if terminated[stop - 1] == truncated[stop - 1] and len(ids) == stop - start:
            buffer.update(ids[-1:], {"truncated": truncated[stop - 1 : stop]})


def _entries(nest: Any, start: int, stop: int) -> Any:
    """Return some steps of a field, in a form that `append_episode` cannot take for another."""
    if isinstance(nest, list | np.ndarray):
        return nest[start:stop]
    if isinstance(nest, tuple) and len(nest) == stop - start:  # Parts, or steps?
        return [map_leaves(lambda _, field, t=t: field[t], nest) for t in range(start, stop)]
    return map_leaves(lambda _, field: field[start:stop], nest)


def _from_infos(infos: Any, length: int, path: str = "infos") -> Any:
    """Return one entry a step. Minari's first entry is the reset's, where it has one."""
    if infos is None:
        return None
    if isinstance(infos, Mapping):
        parts = {key: _from_infos(part, length, join(path, key)) for key, part in infos.items()}
        if parts.keys() == {_NUMBERS_KEY}:
            return parts[_NUMBERS_KEY][:, 0]
        if parts.keys() == {_TEXT_KEY}:
            return [row.tobytes().rstrip(_PADDING).decode() for row in parts[_TEXT_KEY]]
        positions = [f"{_TUPLE_KEY}{index}" for index in range(len(parts))]
        return tuple(map(parts.get, positions)) if parts and {*positions} == {*parts} else parts
    if np.shape(infos)[:1] not in ((length,), (length + 1,)):
        raise invalid(path, f"one entry for each of {length} steps", describe(infos))
    rows = infos[len(infos) - length :]
    is_text = isinstance(rows[0], bytes)
    return [text.decode() for text in rows] if is_text else rows


def export(
    buffer: EpisodeBuffer,
    dataset_id: str,
    env: Any,
    *,
    progress: bool | None = None,
    **metadata: Any,
) -> Any:
    """Write the stored episodes as a new local Minari data set, without loss.

    An episode that has no flag at its end is truncated for Minari's readers, and `load` undoes
    that, by `infos["rlparts_ended_without_a_flag"]`. Images are stored exactly, unless you pass
    `jpeg_encoding=True`. Priorities are left out.

    Extras go into `infos["extras"]`, where the entry for the reset repeats the first step's. They
    can hold numbers and text. A named tuple or dataclass in them comes back as a dict. In Arrow
    and Parquet, other readers find an extra of one number a step as `{"_numbers_": [T + 1, 1]}`,
    and text as `{"_utf8_": [T + 1, width]}`, padded with the byte 255, since Minari can combine
    no other form there.

    Args:
        buffer: Its steps are written as they were appended, whatever its view.
        dataset_id: Such as "cartpole/expert-v0".
        env: The env that gave the steps, or its id or spec. Of a vector env, only the spaces are
            kept, so pass the id if you want `recover_environment` to work.
        progress: Whether to show a progress bar. The default is as for `load`.
        **metadata: For `minari.create_dataset_from_buffers`, such as `author` and `description`.
            A `data_format` of "arrow" or "parquet", in place of "hdf5", needs `minari[arrow]`.

    Returns:
        The `MinariDataset`.

    Raises:
        ValidationError: The id is malformed or taken, the buffer is empty, its steps do not fit
            the env's spaces, or a field would not load back. No data set is left behind.
    """
    if not len(check_instance("buffer", buffer, EpisodeBuffer)):
        raise invalid("buffer", "at least one step", "an empty one")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise invalid(
            "dataset_id", "an id such as 'cartpole/expert-v0'", describe(dataset_id)
        ) from None
    options = _about(env) | metadata
    options.setdefault("jpeg_encoding", False)  # It would change the pixels.
    data_format = check_choice("data_format", options.get("data_format") or "hdf5", _FORMATS)
    spaces = options["observation_space"], options["action_space"]
    newest = EpisodeBuffer.get(buffer, buffer.stored_ids()[-1:], view=View())
    trial = _to_minari(newest, *spaces, data_format)
    _try_field("obs", "obs", spaces[0], trial.observations, data_format)
    _try_field("action", "action", spaces[1], trial.actions, data_format)
    if newest.extras is not None:
        _try_field("extras", "extras", None, trial.infos["extras"], data_format)

    def episodes(bar: Any) -> Iterator[Any]:
        for episode in buffer.episodes():
            yield _to_minari(episode.data, *spaces, data_format)
            bar.update(len(episode.ids))

    folder = minari.storage.get_dataset_path(dataset_id)
    if folder.exists():
        raise invalid("dataset_id", "a new one", f"that of {folder}", "Raise its version.")
    try:
        bar = _progress_bar(f"Exporting {dataset_id}", len(buffer), progress)
        with bar, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")
            return minari.create_dataset_from_buffers(dataset_id, episodes(bar), **options)
    except BaseException as error:
        if "already exists" not in str(error):  # Else another process has just made the folder.
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _about(env: Any) -> dict[str, Any]:
    """Return Minari's keywords for an env and its spaces."""
    if isinstance(env, gym.vector.VectorEnv):
        return {
            "observation_space": env.single_observation_space,
            "action_space": env.single_action_space,
        }
    if isinstance(env, str | gym.envs.registration.EnvSpec):
        env = gym.make(env)
        env.close()  # Only its spec and its spaces are used.
    check_instance("env", env, gym.Env)
    return {
        "env": env,
        "observation_space": env.observation_space,
        "action_space": env.action_space,
    }


def _to_minari(steps: Step, obs_space: Space, action_space: Space, data_format: str) -> Any:
    """Return the steps of one episode as Minari's writers take them."""
    observations = Node.of(steps.obs, batch_kind, "obs").map(_chain, steps.obs, steps.next_obs)
    unflagged = not (steps.terminated[-1] or steps.truncated[-1])
    truncations = steps.truncated.copy()
    if unflagged:
        truncations[-1] = True
    infos = {_UNFLAGGED: np.full((len(truncations) + 1, 1), unflagged)}
    if steps.extras is not None:
        infos["extras"] = _to_infos(steps.extras, "extras", data_format)
    return minari.data_collector.EpisodeBuffer(
        observations=_in_space("obs", obs_space, observations),
        actions=_in_space("action", action_space, steps.action),
        rewards=steps.reward,
        terminations=steps.terminated,
        truncations=truncations,
        infos=infos,
    )


def _try_field(path: str, key: str, space: Any, values: Any, data_format: str) -> None:
    """Write and read back each part of a field, and then all of it under `key`. Name what fails.

    Minari writes much that it cannot read. Extras have no space.
    """
    if isinstance(values, dict | tuple):
        for part in keys_of(values):
            part_space = None if space is None else space[part]
            _try_field(join(path, part), str(part), part_space, values[part], data_format)
    try:
        _write_and_compare(key, space, values, data_format)
    except (AssertionError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        expected = f"a field that Minari can write as {data_format!r} and read back"
        remedy = "Change its key, dtype or value, or pass another `data_format`."
        raise invalid(path, expected, f"one that gives {type(error).__name__}", remedy) from error


def _write_and_compare(key: str, space: Space | None, values: Any, data_format: str) -> None:
    """Store `{key: values}` as the observations of one step, or with no space as its infos."""
    blank, nest = gym.spaces.Discrete(1), {key: values}
    name = "infos" if space is None else "observations"
    obs_space = blank if space is None else gym.spaces.Dict({key: space})
    step = {"actions": [0], "rewards": [0], "terminations": [True], "truncations": [False]}
    episode = minari.data_collector.EpisodeBuffer(**{"observations": [0, 0], name: nest}, **step)
    kind = minari.dataset.minari_storage.MinariStorage
    with tempfile.TemporaryDirectory() as folder:
        storage = kind.new(folder, obs_space, blank, data_format=data_format, jpeg_encoding=False)
        storage.update_episodes([episode])
        (found,) = kind.read(folder).get_episodes([0])
    if space is None:
        np.testing.assert_equal(_from_infos(found[name], 1), _from_infos(nest, 1))
    else:
        np.testing.assert_equal(found[name], nest)


def _chain(path: str, obs: Array, next_obs: Array) -> Array:
    """Return an episode's T + 1 observations."""
    if not np.array_equal(obs[1:], next_obs[:-1].astype(obs.dtype), obs.dtype.kind == "f"):
        got, remedy = "another (see `trust_flags`)", "Minari keeps only one of the two."
        raise invalid(path, "the `next_obs` of the step before", got, remedy)
    return np.concatenate([obs, next_obs[-1:]])


def _in_space(path: str, space: Any, values: Any) -> Any:
    """Check a field against its space, by which Minari reads it but does not write it."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys = keys_of(space)
        if batch_kind("", values) is None or set(keys_of(values)) != set(keys):
            raise invalid(path, f"the parts {list(keys)} of the env's space", describe(values))
        pairs = zip(keys, values_of(values, keys), strict=True)
        parts = {key: _in_space(join(path, key), space[key], part) for key, part in pairs}
        return parts if isinstance(space, Mapping) else tuple(parts.values())
    if isinstance(space, gym.spaces.Text):
        return [check_instance(path, text, str) for text in values]
    if space.shape is None:
        remedy = (
            "If it holds text, pass an `observation_space` or `action_space` with `Text` there."
        )
        raise invalid(path, "a space that Minari can store", type(space).__name__, remedy)
    array = as_array(path, values)
    return check_shape(path, array, (len(array), *space.shape), f"The env's space is {space}.")


def _to_infos(extras: Any, path: str, data_format: str) -> Any:
    """Return dicts of T + 1 entries. The first stands for the reset, and is a copy."""
    if extras is None:
        raise invalid(path, "numbers or text, which are all that Minari stores", "None")
    if batch_kind("", extras):
        keys = keys_of(extras)
        pairs = zip(keys, values_of(extras, keys), strict=True)
        parts = {key: _to_infos(part, join(path, key), data_format) for key, part in pairs}
        if type(extras) in (list, tuple):
            return {f"{_TUPLE_KEY}{index}": part for index, part in parts.items()}
        for key in keys:
            if not isinstance(key, str) or key.startswith((_TUPLE_KEY, _NUMBERS_KEY, _TEXT_KEY)):
                raise invalid(path, "keys that are text, and not reserved", describe(key))
        return parts
    rows = np.concatenate([extras[:1], extras])
    if rows.dtype.hasobject and all(isinstance(row, str) for row in rows):
        return rows.tolist() if data_format == "hdf5" else {_TEXT_KEY: _to_utf8(rows)}
    rows = as_array(path, rows, "Minari stores only numbers and text.")
    return rows if data_format == "hdf5" or rows.ndim > 1 else {_NUMBERS_KEY: rows[:, None]}


def _to_utf8(texts: Array) -> Array:
    """Return one row of bytes for each text. Each is padded, as Arrow refuses rows of no width."""
    rows = [text.encode() for text in texts]
    width = max(map(len, rows)) + 1
    return np.array([np.frombuffer(row.ljust(width, _PADDING), np.uint8) for row in rows])


def _progress_bar(title: str, total: int, progress: bool | None) -> Any:
    shown = progress is None or check_flag("progress", progress)
    delay = 0 if progress or total >= _LARGE else 2
    return tqdm.tqdm(desc=title, total=total, unit="step", disable=not shown, delay=delay)
