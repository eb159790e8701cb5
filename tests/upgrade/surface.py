"""Prints the commands, flags, metrics and public names of whichever package `streams` is."""

import inspect

import typer
from typer.main import get_command

import streams
from streams.cli.app import app
from streams.monitor import metrics


def commands(command, name):
    yield name
    for position, parameter in enumerate(p for p in command.params if p.opts[0][0] != "-"):
        # What takes any number of values also takes one.
        yield from (f"{name} argument {position} {count}" for count in {parameter.nargs, 1})
    yield from (f"{name} {flag}" for p in command.params for flag in p.opts if flag[0] == "-")
    if hasattr(command, "list_commands"):
        context = typer.Context(command)
        for word in command.list_commands(context):
            yield from commands(command.get_command(context, word), f"{name} {word}")


def members(thing, name):
    yield name
    if inspect.isfunction(thing):
        for position, parameter in enumerate(inspect.signature(thing).parameters.values()):
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else position
            yield f"{name}({place} {parameter.name}={parameter.default!r})"
    elif inspect.isclass(thing):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:])
        for member in {*vars(thing), *getattr(thing, "__annotations__", ())}:
            if not member.startswith("_"):
                yield from members(getattr(thing, member, None), f"{name}.{member}")


print(*commands(get_command(app), "streams"), sep="\n")
for public in streams.__all__:
    print(*members(getattr(streams, public), public), sep="\n")
for metric in (*metrics.OF_STAGES, *metrics.OF_MONITOR):
    print(metric.name, *metric.labels)
