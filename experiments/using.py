"""What the commands that use a run of any task share: each task's `TrainedModel` declares its own flags."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seqjax.commands import TRAINING_COMMANDS
from seqjax.errors import UsageError
from seqjax.experiments import flags, trusting
from seqjax.experiments.command import asks_for_help, configure_jax, run
from seqjax.settings import Settings, as_flag
from seqjax.tasks import load_run, task_of
from seqjax.training.devices import on_device


def using_command(name: str) -> Callable[[Callable[..., None]], Callable[[Sequence[str]], int]]:
    """Makes `main(arguments) -> exit status` of a function `(request, trained, method)`.

    `method` is the run's `<name>_command`, with its settings bound.
    """

    def decorate(function: Callable[..., None]) -> Callable[[Sequence[str]], int]:
        ((request_group, _),) = _groups(function).values()

        def call(arguments: Sequence[str]) -> None:
            classes = [task_of(command).trained_class for command in TRAINING_COMMANDS]
            # The larger of two groups that share a flag describes it.
            groups = sorted(
                {group: None for each in classes for group, _ in _groups_of(each, name).values()},
                key=lambda group: -len(group.declarations()),
            )
            if asks_for_help(arguments):
                usage, listing = (
                    f"usage: seqjax {name} [--flag=value ...]",
                    [request_group, *groups, trusting.Trust],
                )
                print(usage, inspect.getdoc(function), flags.describe(listing), sep="\n\n")
                return
            declared = [item for group in (*groups, request_group) for item in group.declarations()]
            values = trusting.given(arguments, declared)
            configure_jax(values)
            request: Any = request_group.from_flags(values)
            for group in groups:  # Before the run is read, which takes longer.
                group.from_flags(values)
            with on_device(request):
                trained = load_run(request.workdir)
                own, method = _groups_of(type(trained), name), getattr(trained, f"{name}_command")
                others = {item.name: item.default for item in declared if item.name not in request.as_dict()}
                _check_flags(
                    values,
                    others,
                    [each for _, names in own.values() for each in names],
                    f"{request.workdir} holds {trained.noun}",
                )
                settings = {label: group.from_flags(values) for label, (group, _) in own.items()}
                function(request, trained, functools.partial(method, **settings))

        return lambda arguments: run(arguments, call, tuned=not asks_for_help(arguments))

    return decorate


def _groups(function: Callable[..., Any]) -> dict[str, tuple[type[Settings], list[str]]]:
    """For each parameter that is a group of settings: its class, and the flags that apply."""
    found = {}
    for name, hint in inspect.get_annotations(function).items():
        group, *names = typing.get_args(hint) if typing.get_origin(hint) is typing.Annotated else (hint,)
        if isinstance(group, type) and issubclass(group, Settings):
            found[name] = group, names or [item.name for item in group.declarations()]
    return found


def _groups_of(trained: type, command: str) -> dict[str, tuple[type[Settings], list[str]]]:
    """Those of its method's parameters, and those that it lists for the method's `**settings`."""
    listed = enumerate(getattr(trained, f"{command}_settings", ()))
    named = {
        f"group_{index}": (group, [item.name for item in group.declarations()]) for index, group in listed
    }
    return _groups(getattr(trained, f"{command}_command")) | named


def _check_flags(
    values: Mapping[str, Any], defaults: Mapping[str, Any], applicable: list[str], subject: str
) -> None:
    """Refuses the flags that mean nothing to this run."""
    idle = [
        as_flag(name, value)
        for name, value in values.items()
        if value != defaults.get(name, value) and name not in applicable
    ]
    if idle:
        others = f". It takes {', '.join(f'--{name}' for name in applicable)}" if applicable else ""
        raise UsageError(f"{subject}, to which these flags do not apply: {' '.join(idle)}{others}")
