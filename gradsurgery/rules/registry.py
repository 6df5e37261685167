"""The registry of rules by name."""

from __future__ import annotations

import dataclasses
import difflib
from typing import Any, Callable, Mapping, Type, TypeVar, Union

from torch import Tensor

from gradsurgery.rules.base import SCOPES, GramRule, Rule, Scope
from gradsurgery.rules.groups import Groups

Definition = TypeVar("Definition", bound=Union[Type[Rule], Callable[[Tensor], Tensor]])

_RULES: dict[str, type[Rule]] = {}


def available_rules() -> list[str]:
    """The names of all registered rules, sorted."""
    return sorted(_RULES)


def register_rule(name: str, *, replace: bool = False) -> Callable[[Definition], Definition]:
    """A decorator that names a `Rule` subclass, or a function from Gram matrices to weights.

    A function maps (units, K, K) to (units, K), as `GramRule.weigh` does, and promises nothing.

    >>> @register_rule("unit_norm")
    ... def unit_norm(gram):
    ...     return gram.diagonal(dim1=-2, dim2=-1).rsqrt()
    """
    key = _canonical(name)

    def register(definition: Definition) -> Definition:
        if key in _RULES and not replace:
            raise ValueError(f"A rule named {key!r} exists. Pass replace=True to replace it.")
        if not isinstance(definition, type):
            rule_type: type[Rule] = _rule_from(definition)
        elif issubclass(definition, Rule):
            rule_type = definition
        else:
            raise TypeError(f"Expected a subclass of Rule or a function, found {definition!r}.")
        rule_type.name = key
        _RULES[key] = rule_type
        return definition

    return register


def rule_class(name: str) -> type[Rule]:
    """The class registered under `name`, in which case is ignored and `-` equals `_`."""
    key = _canonical(name)
    if key not in _RULES:
        close = difflib.get_close_matches(key, _RULES, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown rule {name!r}.{hint} Rules: {', '.join(available_rules())}.")
    return _RULES[key]


def make_rule(rule: str | Rule, **options: Any) -> Rule:
    """A new instance of the named rule. An instance is returned as it is.

    In a name, case is ignored and `-` equals `_`. An unknown name or option is an error that lists
    the valid ones.
    """
    if isinstance(rule, Rule):
        if options:
            raise ValueError(f"The options {sorted(options)} need a rule's name, not an instance.")
        return rule
    rule_type = rule_class(rule)
    if options:
        _check_option_names(rule_type, options)
    try:
        return rule_type(**options)
    except TypeError as error:
        raise ValueError(f"{rule_type.name}: invalid options {options}: {error}") from None


def resolve_scope(rule: Rule, scope: str | None) -> Scope:
    """The scope that was asked for if the rule has it, or for None the rule's default."""
    if scope is None:
        return rule.default_scope
    if scope not in SCOPES:
        raise ValueError(f"Unknown scope {scope!r}. Scopes: {', '.join(SCOPES)}.")
    if scope not in rule.scopes:
        raise ValueError(
            f"The rule {rule.name!r} has no {scope!r} scope. Its scopes: {', '.join(rule.scopes)}."
        )
    return scope


def _canonical(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"Expected a rule's name or a Rule instance, found {name!r}.")
    return name.lower().replace("-", "_")


def _check_option_names(rule_type: type[Rule], options: Mapping[str, Any]) -> None:
    valid = [field.name for field in dataclasses.fields(rule_type)]
    unknown = sorted(set(options) - set(valid))
    if unknown:
        raise ValueError(
            f"Unknown option {', '.join(map(repr, unknown))} for the rule {rule_type.name!r}. "
            f"Its options: {', '.join(valid) or 'none'}."
        )


def _rule_from(function: Callable[[Tensor], Tensor]) -> type[Rule]:
    class FunctionRule(GramRule):
        promises = ()

        def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
            return function(gram)

        def __reduce__(self) -> tuple[Any, ...]:
            return make_rule, (self.name,)

    return FunctionRule
