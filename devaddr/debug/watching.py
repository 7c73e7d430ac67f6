"""The hooks with which `Recorder.watch` follows a model of PyTorch or MindSpore."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from devaddr.debug.frameworks import is_instance, is_tensor, named_parts
from devaddr.errors import ArgumentError, StateError
from devaddr.runtime.threads import Lock

_ROOT = "(model)"


class Watcher:
    """Names the tensors of the watched models, and passes each to `capture(tensor, name, slot, module)`."""

    def __init__(self, capture: Callable[[Any, str, int, str], None]) -> None:
        self._capture = capture
        self._models: list[Any] = []
        self._handles: list[Any] = []
        self._calls: Counter[str] = Counter()
        self._lock = Lock()

    def watch(self, model: Any, backward: bool) -> None:
        if any(model is other for other in self._models):
            raise ArgumentError("this recorder watches the model already")
        if is_instance(model, "torch.nn", "Module"):
            self._watch_torch(model, backward)
        elif is_instance(model, "mindspore.nn", "Cell"):
            self._watch_mindspore(model, backward)
        else:
            raise ArgumentError(f"expected a torch.nn.Module or a mindspore.nn.Cell, not {type(model).__name__}")
        self._models.append(model)

    def next_step(self) -> None:
        with self._lock:
            self._calls.clear()

    def close(self) -> None:
        self._models.clear()
        while self._handles:
            self._handles.pop().remove()

    def _numbered(self, name: str) -> str:
        """`name` the first time in a step, then `name#2` and so on."""
        with self._lock:
            self._calls[name] += 1
            return name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"

    def _record(self, module: str, name: str, x: Any) -> str:
        call = self._numbered(name)
        for part, slot, tensor in named_parts(x, call):
            if is_tensor(tensor):
                self._capture(tensor, part, slot, module)
        return call

    def _record_gradient(self, module: str, name: str, gradient: Any) -> None:
        self._record(module, name, gradient)  # returns None: a hook's result would replace the gradient

    def _watch_mindspore(self, model: Any, backward: bool) -> None:
        mindspore = sys.modules["mindspore"]
        if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
            raise ArgumentError("MindSpore runs no hooks in GRAPH_MODE; use PYNATIVE_MODE, or MindSpore's own dump")

        def forward(name: str, cell: Any, inputs: Any, output: Any) -> None:
            self._record(name, name, output)

        def gradients(name: str, cell: Any, of_inputs: Any, of_outputs: Any) -> None:
            self._record(name, f"{name}.grad_output", of_outputs)
            self._record(name, f"{name}.grad_input", of_inputs)

        for name, cell in model.cells_and_names():
            self._handles.append(cell.register_forward_hook(partial(forward, name or _ROOT)))
            if backward:
                self._handles.append(cell.register_backward_hook(partial(gradients, name or _ROOT)))
        if backward:
            self._watch_parameters(model.parameters_and_names())

    def _watch_torch(self, model: Any, backward: bool) -> None:
        modules = [(name or _ROOT, module) for name, module in model.named_modules()]
        for name, module in modules:
            if is_instance(module, "torch.jit", "ScriptModule"):
                raise ArgumentError(
                    f"{name} is TorchScript, which runs no hooks; watch the model before it is scripted"
                )
        for name, module in modules:
            hooks = _TorchHooks(name, backward, partial(self._record, name), partial(self._record_gradient, name))
            if backward:
                self._handles.append(module.register_forward_pre_hook(hooks.before, with_kwargs=True))
            self._handles.append(module.register_forward_hook(hooks.after, always_call=backward))
        if backward:
            self._watch_parameters(model.named_parameters())

    def _watch_parameters(self, parameters: Any) -> None:
        for name, parameter in parameters:
            if parameter.requires_grad:
                hook = partial(self._record_gradient, name.rpartition(".")[0] or _ROOT, f"{name}.grad")
                self._handles.append(parameter.register_hook(hook))


class _TorchHooks:
    """For one module. PyTorch's own backward hooks would refuse in-place operators and pass over dicts."""

    def __init__(
        self, name: str, backward: bool, record: Callable[[str, Any], str], record_gradient: Callable[[str, Any], None]
    ) -> None:
        self._name, self._backward, self._record, self._record_gradient = name, backward, record, record_gradient
        self._running = threading.local()

    def __deepcopy__(self, memo: object) -> _TorchHooks:
        """A copy of a watched model is not watched."""
        return _TorchHooks("", False, lambda name, x: name, lambda name, x: None)

    def __reduce__(self) -> NoReturn:
        raise StateError("a watched model cannot be pickled; close the recorder first, or save its state_dict()")

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Give the module aliases of its inputs, whose gradients then come from this module alone."""
        if not self._backward:
            return None
        call = _Call(bool(getattr(module, "inplace", False)))
        vars(self._running).setdefault("calls", []).append(call)
        if not sys.modules["torch"].is_grad_enabled():
            return None

        def own(x: Any) -> Any:
            if not (is_instance(x, "torch", "Tensor") and x.requires_grad) or x.is_nested or x.is_sparse:
                return x
            if id(x) not in call.inputs:  # attention tests whether `query is key`
                alias = x.clone() if call.in_place else x.view_as(x)  # writing to a view would drop its hook
                alias.register_hook(partial(self._input_gradient, call, len(call.inputs)))
                call.inputs[id(x)] = x, alias
            return call.inputs[id(x)][1]

        return tuple(map(own, args)), {key: own(value) for key, value in kwargs.items()}

    def after(self, module: Any, args: Any, output: Any) -> Any:
        name = self._name if output is None else self._record(self._name, output)
        if not self._backward or not getattr(self._running, "calls", None):
            return None
        call = self._running.calls.pop()
        call.name, inputs, call.inputs = name, call.inputs, {}
        for path, slot, tensor in named_parts(output, ""):
            if is_instance(tensor, "torch", "Tensor") and tensor.grad_fn:
                label = f"{name}.grad_output{path}" + f":{slot}" * bool(slot)
                tensor.grad_fn.register_prehook(partial(self._output_gradient, label, tensor.output_nr))
        if not call.in_place:
            return None
        # The module was given copies. What it wrote to them goes to the caller's tensors, which it may also return.
        written = [(x.copy_(copy), copy) for x, copy in inputs.values() if copy._version]
        return next((x for x, copy in written if copy is output), None)

    def _input_gradient(self, call: _Call, slot: int, gradient: Any) -> None:
        self._record_gradient(f"{call.name}.grad_input" + f":{slot}" * bool(slot), gradient)

    def _output_gradient(self, name: str, index: int, gradients: Any) -> None:
        self._record_gradient(name, gradients[index])


class _Call:
    def __init__(self, in_place: bool) -> None:
        self.in_place, self.name = in_place, ""
        self.inputs: dict[int, tuple[Any, Any]] = {}  # by id: the caller's tensor, and the module's
