"""Minari data sets, into an `EpisodeBuffer` and out of one."""

from __future__ import annotations

import itertools
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlparts import EpisodeBuffer, Step, View
from rlparts.nest import batch_kind, join, keys_of, map_leaves, values_of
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
        progress: Whether to show a progress bar. By default a large or slow data set has one.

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
    old_notes = _notes_of_version_0_2(dataset)
    with _progress_bar(f"Loading {dataset.id}", total, progress) as bar:
        for episode in dataset.iterate_episodes():
            found = dict(episode.infos or {})
            note = found.pop(_UNFLAGGED, old_notes.get(episode.id))
            extras = found or None
            if not infos:
                extras = None if note is None else found.get("extras")
            _append(buffer, episode, _from_infos(extras, len(episode)), bool(np.any(note)))
            bar.update(len(episode))
    return total


def _notes_of_version_0_2(dataset: Any) -> dict[int, bool]:
    """Whether each episode ended without a flag, if the data set says so in its metadata."""
    if not dataset.storage.metadata.get("exported_by_rlparts"):
        return {}
    notes = dataset.storage.get_episode_metadata(dataset.episode_indices)
    return {int(note["id"]): "ended_without_a_flag" in note for note in notes}


def _append(buffer: EpisodeBuffer, episode: Any, extras: Any, unflagged: bool) -> None:
    terminated = as_mask("terminations", episode.terminations)
    truncated = as_mask("truncations", episode.truncations) & (not unflagged)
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
    """Some steps of a field, in a form that `append_episode` cannot take for another."""
    if isinstance(nest, list | np.ndarray):
        return nest[start:stop]
    if isinstance(nest, tuple) and len(nest) == stop - start:  # Parts, or steps?
        return [map_leaves(lambda _, field, t=t: field[t], nest) for t in range(start, stop)]
    return map_leaves(lambda _, field: field[start:stop], nest)


def _from_infos(infos: Any, length: int, path: str = "infos") -> Any:
    """Give one entry a step. Minari's first entry is the reset's, where it has one."""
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
    that. Extras go into `infos["extras"]`.

    Args:
        buffer: Its steps are written as they were appended, whatever its view.
        dataset_id: Such as "cartpole/expert-v0".
        env: The env that gave the steps, or its id or spec. Of a vector env, only the spaces are
            kept.
        progress: Whether to show a progress bar. By default a large or slow export has one.
        **metadata: For `minari.create_dataset_from_buffers`, such as `author` and `description`.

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
    folder = minari.storage.get_dataset_path(dataset_id)
    if folder.exists():
        raise invalid("dataset_id", "a new one", f"that of {folder}", "Raise its version.")
    options = _about(env) | metadata
    options.setdefault("jpeg_encoding", False)  # It would change the pixels.
    spaces = options["observation_space"], options["action_space"]
    data_format = check_choice("data_format", options.get("data_format") or "hdf5", _FORMATS)
    step = EpisodeBuffer.get(buffer, buffer.stored_ids()[-1:], view=View())
    _try_each_field(_to_minari(step, *spaces, data_format), *spaces, data_format)

    def episodes(bar: Any) -> Iterator[Any]:
        for episode in buffer.episodes():
            yield _to_minari(episode.data, *spaces, data_format)
            bar.update(len(episode.ids))

    try:
        bar = _progress_bar(f"Exporting {dataset_id}", len(buffer), progress)
        with bar, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")
            dataset = minari.create_dataset_from_buffers(dataset_id, episodes(bar), **options)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return dataset


def _about(env: Any) -> dict[str, Any]:
    """Minari's keywords for an env and its spaces."""
    if isinstance(env, gym.vector.VectorEnv):
        spaces, env = (env.single_observation_space, env.single_action_space), None
    elif isinstance(env, str | gym.envs.registration.EnvSpec):
        with gym.make(env) as env:
            spaces = env.observation_space, env.action_space
    else:
        spaces = check_instance("env", env, gym.Env).observation_space, env.action_space
    return {"env": env, "observation_space": spaces[0], "action_space": spaces[1]}


def _to_minari(steps: Step, obs_space: Space, action_space: Space, data_format: str) -> Any:
    observations = map_leaves(_chain, steps.obs, steps.next_obs)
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


def _try_each_field(step: Any, obs_space: Space, action_space: Space, data_format: str) -> None:
    """Write each field of one step alone, and read it back. Minari writes what it cannot read."""
    fields = [
        *_each_field("obs", obs_space, step.observations),
        *_each_field("action", action_space, step.actions),
        *_each_field("", None, step.infos),
    ]
    for path, space, values in fields:
        try:
            _write_and_compare(space, values, data_format)
        except (AssertionError, LookupError, NotImplementedError, TypeError, ValueError) as error:
            expected = f"a field that Minari can write as {data_format!r} and read back"
            remedy = "Change its key, dtype or value, or pass another `data_format`."
            got = f"one that gives {type(error).__name__}"
            raise invalid(path, expected, got, remedy) from error


def _each_field(path: str, space: Any, values: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each field's path, with a space and a nest that hold that field alone."""
    if isinstance(values, tuple) and values:
        for index, part in enumerate(values):
            yield from _each_field(join(path, index), space[index], part)
    elif isinstance(values, dict) and values:
        for key, part in values.items():
            part_space = None if space is None else space[key]
            for name, alone, nest in _each_field(join(path, key), part_space, part):
                yield name, None if alone is None else gym.spaces.Dict({key: alone}), {key: nest}
    else:
        yield path, space, values


def _write_and_compare(space: Space | None, values: Any, data_format: str) -> None:
    """Store `values` as the observations of one step, or with no space as its infos."""
    blank, name = gym.spaces.Discrete(1), "infos" if space is None else "observations"
    episode = minari.data_collector.EpisodeBuffer(
        actions=[0],
        rewards=[0],
        terminations=[True],
        truncations=[False],
        **{"observations": [0, 0], name: values},
    )
    kind = minari.dataset.minari_storage.MinariStorage
    with tempfile.TemporaryDirectory() as folder:
        spaces = blank if space is None else space, blank
        storage = kind.new(folder, *spaces, data_format=data_format, jpeg_encoding=False)
        storage.update_episodes([episode])
        (found,) = kind.read(folder).get_episodes([0])
    if space is None:
        np.testing.assert_equal(_from_infos(found[name], 1), _from_infos(values, 1))
    else:
        np.testing.assert_equal(found[name], values)


def _chain(path: str, obs: Array, next_obs: Array) -> Array:
    """Give an episode's T + 1 observations."""
    if not np.array_equal(obs[1:], next_obs[:-1].astype(obs.dtype), obs.dtype.kind == "f"):
        got, remedy = "another (see `trust_flags`)", "Minari keeps only one of the two."
        raise invalid(
            join("obs", path).rstrip("."), "the `next_obs` of the step before", got, remedy
        )
    return np.concatenate([obs, next_obs[-1:]])


def _in_space(path: str, space: Any, values: Any) -> Any:
    """Minari reads a field back by its space, but writes it without looking."""
    is_dict, is_tuple = isinstance(space, gym.spaces.Dict), isinstance(space, gym.spaces.Tuple)
    if is_dict or is_tuple:
        keys = tuple(space.keys()) if is_dict else tuple(range(len(space)))
        if batch_kind("", values) is None or set(keys_of(values)) != set(keys):
            raise invalid(path, f"the parts {list(keys)} of the env's space", describe(values))
        pairs = zip(keys, values_of(values, keys), strict=True)
        parts = {key: _in_space(join(path, key), space[key], part) for key, part in pairs}
        return parts if is_dict else tuple(parts.values())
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
    """Give dicts of T + 1 entries. The first stands for the reset, and is a copy."""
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
    """Give one row of bytes for each text. Each is padded, as Arrow refuses rows of no width."""
    rows = [text.encode() for text in texts]
    width = max(map(len, rows)) + 1
    return np.array([np.frombuffer(row.ljust(width, _PADDING), np.uint8) for row in rows])


def _progress_bar(title: str, total: int, progress: bool | None) -> Any:
    shown = progress is None or check_flag("progress", progress)
    delay = 0 if progress or total >= _LARGE else 2
    return tqdm.tqdm(desc=title, total=total, unit="step", disable=not shown, delay=delay)
