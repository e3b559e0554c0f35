"""A lane that watches every torch operator of a stage, and holds it to its declaration."""

from unittest.mock import patch

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulation import address, tensors_in
from trainer.pipeline.lanes import InlineLane
from trainer.pipeline.stage import Memory

CONSTANT = Memory("a constant", None)


class Undeclared(Exception):
    pass


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class _Watch(TorchDispatchMode):
    def __init__(self, known):
        super().__init__()
        self._known = known
        self.found = {}  # by address: a tensor that was there before the stage, and its bytes then
        self.made = {}
        self.saved = set()
        self.collective = False

    def see(self, value):
        for tensor in tensors_in(value):
            if (at := address(tensor)) and at not in self.made and not self.holder_of(at):
                self.found[at] = _bytes(tensor), _bytes(tensor).clone()

    def holder_of(self, at):
        """Return where the found tensor begins that has this address, which a numpy view hides."""
        starts = (start for start, (x, _) in self.found.items() if start <= at < start + len(x))
        return next(starts, None)

    def save(self, tensor):
        self.saved.add(address(tensor))
        return tensor

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.collective |= operator.namespace == "c10d"
        is_new = (
            operator is torch.ops.aten.lift_fresh.default and address(args[0]) not in self._known
        )
        if is_new and not self.holder_of(address(args[0])):
            self.made[address(args[0])] = _bytes(args[0])  # numpy has made it
        self.see([args, list((kwargs or {}).values())])
        result = operator(*args, **kwargs or {})
        for tensor in tensors_in(result):
            if not self.holder_of(address(tensor)):
                self.made[address(tensor)] = _bytes(tensor)
        return result


class AuditedLane(InlineLane):
    """One object serves as every lane. It keeps all memory, so that no address is used twice."""

    def __init__(self, declarations):
        self._declarations = declarations
        self._wholes = dict(part for s in declarations.stages.values() for part in s.parts)
        self._known = {}  # by address: (what it is, its bytes)
        self._state = []
        self._on_tape = {}  # by buffer: the temporaries that autograd keeps for it

    def name_state(self, name, tensors):
        self._state += tensors
        self._known |= {address(t): (Memory(name, None), _bytes(t)) for t in tensors}

    def run(self, work):
        name, watch = work.stage.name, _Watch(self._known)
        allowed = self._declarations.touches(name, work.batch) | {CONSTANT: False}
        declared = self._declarations.stages[name]
        for memory in (*declared.holds, *dict(declared.takes)):  # one tensor serves every batch
            allowed[Memory(memory, None)] = name != "look_up"
        for part in set(declared.changes) & self._wholes.keys():  # it lies within its whole's bytes
            allowed[Memory(self._wholes[part], work.batch)] = True
        watch.see([buffer.value for buffer in work.arguments])
        # FBGEMM's kernels change state without saying so, and might do it without an operator.
        state = [(_bytes(t), _bytes(t).clone()) for t in self._state]
        # Memory is told apart by its allocation, so each batch needs one of its own.
        alone = patch("trainer.data.loader.collate.MAX_COLLATED_BATCHES", 1)
        with alone, watch, saved_tensors_hooks(watch.save, lambda tensor: tensor):
            work()

        def what(tensor):
            return self._known.get(address(tensor), (CONSTANT,))[0]

        on_tape = {at for memory in allowed for at in self._on_tape.get(memory, ())}
        for at, (tensor, _) in watch.found.items():
            if what(tensor) not in allowed and at not in on_tape:
                raise Undeclared(f"{name} touches {what(tensor).name}")
        for tensor, before in [*watch.found.values(), *state]:
            if not allowed.get(what(tensor)) and not torch.equal(tensor, before):
                raise Undeclared(f"{name} changes {what(tensor).name}")
        if watch.collective and not self._declarations.stages[name].collective:
            raise Undeclared(f"{name} is a collective")
        self._label(work, watch)

    def _label(self, work, watch):
        name = work.stage.name
        for buffer in work.results:
            behind = [Memory(x, work.batch) for x in self._declarations.behind(buffer.name)]
            for tensor in filter(address, tensors_in(buffer.value)):
                at = watch.holder_of(address(tensor)) or address(tensor)
                memory, _ = self._known.setdefault(at, (behind[0], _bytes(tensor)))
                if memory not in behind:
                    raise Undeclared(f"{name} returns a view of {memory.name}")
                if tensor.grad_fn:
                    self._on_tape[behind[0]] = watch.saved & watch.made.keys()
        for at, tensor in watch.made.items():
            self._known.setdefault(at, (Memory(f"a temporary of {name}", work.batch), tensor))
