"""Which parameters are frozen, and which modules are in train mode, as parts of the state."""

import operator
from collections.abc import Iterable

from paceline._frameworks.base import Framework, Model, Stateful, Tensor

LAST_PASSES = "(train mode of the last passes)"
_TRAINING = operator.attrgetter("training")


def _text(flags: Iterable[bool]) -> str:
    return bytes(flags).hex()[1::2]


class Modes:
    def __init__(self, framework: Framework, modules: list[Model], tensors: list[Tensor]) -> None:
        self._framework = framework
        self._modules = [each for top in modules for each in framework.modules(top)]
        self._tensors = tensors
        self._model_size = len(list(framework.modules(modules[0])))
        self.in_last_passes = ""
        self.is_outside_loop = False
        self.parts = {
            "requires_grad": Stateful(self.requires_grad, self._set_requires_grad),
            "train_mode": Stateful(self._saved_train_mode, self.set_train_mode),
            LAST_PASSES: Stateful(lambda: self.in_last_passes, self._set_last_passes),
        }

    def requires_grad(self) -> str:
        return _text(self._framework.which_require_grad(self._tensors))

    def train_mode(self) -> str:
        return _text(map(_TRAINING, self._modules))

    def note_passes(self) -> None:
        self.in_last_passes = self.train_mode()

    def before_validation(self) -> str:
        """A script often calls eval() as it ends, and train() only before its loop."""
        text = self.train_mode()
        return text if "1" in text[: self._model_size] else self.in_last_passes or text

    def _saved_train_mode(self) -> str:
        return self.before_validation() if self.is_outside_loop else self.train_mode()

    def _set_last_passes(self, text: str) -> None:
        self.in_last_passes = text

    def _set_requires_grad(self, text: str) -> None:
        if len(text) == len(self._tensors):
            for tensor, flag in zip(self._tensors, text, strict=True):
                if self._framework.requires_grad(tensor) != (flag == "1"):
                    self._framework.set_requires_grad(tensor, flag == "1")

    def set_train_mode(self, text: str) -> None:
        if len(text) != len(self._modules):
            return
        # A module's own train() may do more than set the flag. Parents come before children.
        for module, flag in zip(self._modules, text, strict=True):
            if module.training != (flag == "1"):
                module.train() if flag == "1" else module.eval()
                module.training = flag == "1"
