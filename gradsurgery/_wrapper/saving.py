"""The wrapper's `state_dict`: the bare optimizers' own, plus one entry that they ignore."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gradsurgery._wrapper.refresh import Refresh
from gradsurgery._wrapper.state import State, scope_for
from gradsurgery.rules import available_rules, make_rule, rule_class

KEY = "gradsurgery"
FORMAT_VERSION = 1


def state_dict(state: State) -> dict[Any, Any]:
    inner, rule = state.settings.inner, state.settings.rule
    if inner.single is not None:
        saved = dict(inner.single.state_dict())
    else:
        saved = {key: optimizer.state_dict() for key, optimizer in inner.by_key().items()}
    saved[KEY] = {
        "version": FORMAT_VERSION,
        "first_rule": _described(*state.first_rule),
        "rule": _described(rule.name, rule.options),
        "scope": state.scope,
        "first_scope": state.first_scope,
        "rule_state": dict(rule.state),
    }
    if state.settings.refresh.every > 1:
        saved[KEY]["refresh"] = state.settings.refresh.state_dict()
    return saved


def load_state_dict(state: State, saved: Mapping[Any, Any] | Sequence[Any]) -> None:
    bare = dict(saved) if isinstance(saved, Mapping) else dict(enumerate(saved))
    ours = bare.pop(KEY, None)
    if ours is not None and ours.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"Expected gradsurgery state of format version {FORMAT_VERSION}, found "
            f"{ours.get('version')!r}. A later release wrote it: upgrade gradsurgery."
        )
    optimizers = state.settings.inner.by_key()
    if len(optimizers) == 1 and "param_groups" in bare:
        bare = dict.fromkeys(optimizers, bare)
    if set(bare) != set(optimizers):
        expected = "one optimizer" if None in optimizers else f"the optimizers {list(optimizers)}"
        raise ValueError(f"Expected the state of {expected}, found the keys {list(bare)}.")
    for key, optimizer in optimizers.items():
        sizes = [
            [len(group["params"]) for group in groups]
            for groups in (optimizer.param_groups, bare[key]["param_groups"])
        ]
        if sizes[0] != sizes[1]:
            whose = "" if key is None else f" for {key!r}"
            raise ValueError(
                f"Expected parameter groups of sizes {sizes[0]}{whose}, found {sizes[1]}."
            )
    for key, optimizer in optimizers.items():
        optimizer.load_state_dict(bare[key])
    if ours is not None:
        _restore_rule(state, ours)


def _restore_rule(state: State, ours: Mapping[str, Any]) -> None:
    """The same program gets back the rule it had reached; one given another rule keeps that."""
    settings, saved = state.settings, _completed(ours["rule"])
    own = _described(settings.rule.name, settings.rule.options)
    if own in (_completed(ours["first_rule"]), saved) and state.scope in (
        ours["first_scope"],
        ours["scope"],
    ):
        rule = settings.rule
        if own != saved and saved["name"] in available_rules():
            rule = make_rule(saved["name"], **saved["options"])
        settings.scope = scope_for(rule, ours["scope"], settings.refresh.every)
        settings.rule, state.scope = rule, ours["scope"]
    same = _described(settings.rule.name, settings.rule.options) == saved
    reused = copy.deepcopy(ours.get("refresh", {})) if same else {}
    settings.refresh = Refresh(settings.refresh.every, **reused)
    if settings.rule.name == saved["name"]:
        settings.rule.state.clear()
        settings.rule.state.update(ours["rule_state"])


def _completed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved rule, with the defaults of any options that it has gained since."""
    known = saved["name"] in available_rules()
    fields = dataclasses.fields(rule_class(saved["name"])) if known else ()
    defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    return _described(saved["name"], {**defaults, **saved["options"]})


def _described(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Plain data only, so that `torch.load(weights_only=True)` accepts it."""
    return {"name": name, "options": {key: _plain(value) for key, value in options.items()}}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if type(value) in (bool, int, float, str, type(None)) else repr(value)
