"""Walks through fresh envs, names the objects that they hold, and marks what each holds at first.

A *slot* is an attribute of a named object, or the contents of a named container. Its *mark* shows
later whether it has changed. An object gets its name from the slot in which it is first met:

    0.grid              the list, array or object in the attribute `grid` of env 0
    0.agents.2          the second object inside the list `0.agents`
    0.logs..handle0     the first handle (a socket, say), lock or log inside the dict `0.logs`

Stored runs refer to objects by these names, so the order of the walk must not change.
"""

from contextlib import suppress
from typing import Any

from upslope.envs.state.checksums import is_code, is_lock_or_outlet
from upslope.envs.state.marks import mark_of
from upslope.envs.state.objects import SHARED, EnvObjects, Slot, keeps_state_in_attributes
from upslope.envs.state.secret_text import secrets_in
from upslope.envs.state.serialization import CONTAINERS, class_name
from upslope.portable.attributes import is_plain_object


def discover(envs: list[Any], num_envs: int) -> EnvObjects:
    """Name and mark all that these envs hold. `num_envs` counts the copies inside a vector env."""
    objects = EnvObjects(num_envs)
    for index, env in enumerate(envs):
        objects.roots.append(str(index))
        objects.code.adopt(type(env).__module__)
        objects.add(env, str(index), label=class_name(env))
    _visit_new_objects(objects)

    # The shared variables come last, so an object that an env holds too is named after the env.
    objects.roots.append(SHARED)
    objects.by_name[SHARED] = objects.code.variables
    objects.first_marks[SHARED] = {}
    discover_shared(objects)
    return objects


def discover_shared(objects: EnvObjects) -> None:
    """Name and mark what the shared variables hold, as far as they have not been visited yet."""
    while True:  # An object may lead to more code, and that to more variables.
        new_slots = [slot for slot in objects.slots(SHARED) if not objects.was_discovered(slot)]
        if not new_slots:
            break
        for slot in new_slots:
            _visit(objects, slot)
        _visit_new_objects(objects)
    for cls in objects.code.classes:
        objects.classes.setdefault(cls.__qualname__, cls)


def _visit_new_objects(objects: EnvObjects) -> None:
    """Visit the slots of each named object that has no marks yet, until no new object turns up."""
    while True:
        new_names = [name for name in objects.by_name if name not in objects.first_marks]
        if not new_names:
            return
        for name in new_names:
            objects.first_marks[name] = {}
            for slot in objects.slots(name):
                _visit(objects, slot)


def _visit(objects: EnvObjects, slot: Slot) -> None:
    """Name the objects and the secrets in one slot, and keep its first mark."""
    path = f"{slot.owner}.{slot.attribute}"
    value = objects.value(slot)
    with suppress(Exception):  # A dead proxy raises at any question.
        if not slot.is_contents and _has_slots_of_its_own(value):
            objects.add(value, path, objects.label(slot))
        for place, secret in secrets_in(slot.variable_name, value).items():
            objects.secrets[f"{path}.secret{place}"] = secret

    if slot.owner in objects.sealed:  # A handle, or its wrapper: nothing inside it gets a name.
        objects.first_marks[slot.owner][slot.attribute] = mark_of(objects, slot).token
        return

    namer = _InnerObjectNamer(objects, slot)
    mark = mark_of(objects, slot, on_meet=namer.meet)
    # Handles, locks and logs cannot be stored. With names, they can be referred to, and so the
    # container that holds them can be.
    unwritable = mark.reading.handles + namer.locks_and_outlets
    for number, handle in enumerate(unwritable):
        objects.add(handle, f"{path}.handle{number}", objects.label(slot))
    if unwritable:
        mark = mark_of(objects, slot)  # They now count by their names, which changes the mark.
    objects.first_marks[slot.owner][slot.attribute] = mark.token


def _has_slots_of_its_own(value: Any) -> bool:
    return isinstance(value, CONTAINERS) or keeps_state_in_attributes(value)


class _InnerObjectNamer:
    """Names the objects inside one slot's value, in the order in which its checksum meets them."""

    def __init__(self, objects: EnvObjects, slot: Slot) -> None:
        self._objects = objects
        self._slot = slot
        self._path = slot.owner if slot.is_contents else f"{slot.owner}.{slot.attribute}"
        self._count = 0
        self.locks_and_outlets: list[Any] = []
        """The locks, logs and output files that were met. `_visit` names them with the handles."""

    def meet(self, value: Any) -> None:
        """Name a plain object. Of any other, note the code or the class."""
        objects = self._objects
        if is_code(value):
            objects.code.add(value)
        elif is_lock_or_outlet(value):
            self.locks_and_outlets.append(value)
        elif is_plain_object(value):
            self._count += 1
            objects.add(value, f"{self._path}.{self._count}", objects.label(self._slot))
        else:
            objects.classes.setdefault(class_name(value), type(value))
