"""Which parameters are frozen, and which modules are in train mode, as parts of the state."""

from paceline._frameworks.base import Framework, Model, Stateful, Tensor


def _text(flags: list[bool]) -> str:
    return bytes(flags).hex()[1::2]


class Modes:
    def __init__(self, framework: Framework, modules: list[Model], tensors: list[Tensor]) -> None:
        self._framework = framework
        self._modules = [each for top in modules for each in framework.modules(top)]
        self._tensors = tensors
        self._in_last_passes: str | None = None
        # A script that leaves the loop often calls eval() first, and train() before it comes back.
        self.is_outside_loop = False
        self.parts = {
            "requires_grad": Stateful(self.requires_grad, self._set_requires_grad),
            "train_mode": Stateful(self._saved_train_mode, self._set_train_mode),
        }

    def requires_grad(self) -> str:
        return _text(list(map(self._framework.requires_grad, self._tensors)))

    def train_mode(self) -> str:
        return _text([bool(each.training) for each in self._modules])

    def note_passes(self) -> None:
        self._in_last_passes = self.train_mode()

    def _saved_train_mode(self) -> str:
        return (self.is_outside_loop and self._in_last_passes) or self.train_mode()

    def _set_requires_grad(self, text: str) -> None:
        if len(text) == len(self._tensors):
            for tensor, flag in zip(self._tensors, text, strict=True):
                if self._framework.requires_grad(tensor) != (flag == "1"):
                    self._framework.set_requires_grad(tensor, flag == "1")

    def _set_train_mode(self, text: str) -> None:
        if len(text) != len(self._modules):
            return
        # A module's own train() may do more than set the flag. Parents come before children.
        for module, flag in zip(self._modules, text, strict=True):
            if module.training != (flag == "1"):
                module.train() if flag == "1" else module.eval()
                module.training = flag == "1"
        self._in_last_passes = text
