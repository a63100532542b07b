"""Write docs/reference.md from the signatures and docstrings: `python -m tests.reference`."""

import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
HEAD = """# Reference

Each public name has the first line of its docstring here. The whole docstring gives the arguments,
shapes and errors: read it with `help(ReplayBuffer.sample)`, or in your editor. A name comes from
`rlparts`, unless its heading is another module. `python -m tests.reference` writes this page."""

# Each section's title, its page in the manual, and its names.
SECTIONS = [
    ("Buffers", "replay", "ReplayBuffer Batch Uniform Prioritized Sampler ValidationError"),
    ("Columns", "storage", "Bits Sparse Compressed Column"),
    ("Episodes", "episodes", "EpisodeBuffer Step NStep NStepRow Frames Hindsight"),
    ("Sequences", "sequences", "Sequences SequenceRow View Window lambda_returns TwoHot"),
    ("Data sets", "datasets", "Stats EpisodeStats Mixture"),
    (
        "Root noise",
        "root-noise",
        "RootNoiseMixer DirichletNoise ShapedDirichletNoise GumbelRoot masked_softmax visit_policy"
        " forced_playouts prune_visits",
    ),
    ("Search", "search", "SearchTree PUCT GumbelRule Rule Nodes"),
    ("Writers", "workers", "Inbox Writer"),
    ("rlparts.integrations.ray", "ray", "ShardedReplay RowsLostWarning"),
    ("rlparts.integrations.gymnasium", "integrations", "record"),
    ("rlparts.integrations.sb3", "integrations", "SB3ReplayBuffer PrioritizedDQN"),
    ("rlparts.integrations.torch", "integrations", "to_torch"),
    ("rlparts.integrations.minari", "datasets", "load export"),
]
LIKE_A_BUFFER = {"Mixture", "Inbox", "Writer", "ShardedReplay"}  # Their calls need no line each.
NOT_BUILT_BY_USERS = {"Window", "Writer", "ValidationError", "RowsLostWarning", "Rule", "Sampler"}


def parameters_of(thing):
    """The signature, without `self`, annotations, or defaults that come from the class."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(thing).parameters.values()
        if each.name != "self"
    ]
    text = str(inspect.Signature(parameters)).replace("=NOTHING", "=...")
    return re.sub(r"<class '.*\.(\w+)'>", r"\1", text)


def summary(thing):
    return inspect.getdoc(thing).splitlines()[0]


def members(kind):
    """Yield the public calls and properties of a class, but for plain overrides."""
    for key, member in vars(kind).items():
        inherited = getattr(kind.__mro__[1], key, None)
        if key[0] == "_" or key == "path_in":
            continue
        if isinstance(member, property) and not inherited:
            yield f"`{key}`", summary(member)
        if inspect.isfunction(member):
            own = parameters_of(member)
            if not inherited or parameters_of(inherited) != own:
                yield f"`{key}{own}`", summary(member)


def entry(name, thing):
    parameters = "" if name in NOT_BUILT_BY_USERS else parameters_of(thing)
    head = f"**`{name}{parameters}`**: {summary(thing)}"
    found = list(members(thing)) if inspect.isclass(thing) else []
    if name in LIKE_A_BUFFER:
        return f"{head}\nIt has {', '.join(call for call, _ in found)}."
    return "\n".join([head, *(f"- {call}: {about}" for call, about in found)])


def text():
    parts = [HEAD]
    for title, page, names in SECTIONS:
        module = importlib.import_module(title if "." in title else "rlparts")
        parts.append(f"## [{title}]({page}.md)")
        parts += [entry(name, getattr(module, name)) for name in names.split()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
