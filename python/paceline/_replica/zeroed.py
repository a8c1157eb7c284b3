"""Gives an unused parameter a gradient of zeros, if the script's zero_grad() would leave it one.

That is Paddle's default. It matters because momentum and weight decay move a parameter whose
gradient is zeros, and not one whose gradient is None.
"""

from collections.abc import Iterable

from paceline._frameworks.base import Framework, Stateful, Tensor
from paceline._replica.gradients import Gradients

PART = "(zeroed gradients)"

# A parameter's flags: it has had a gradient since that was last None, and the script zeroes it.
_HAD, _ZEROED = 1, 2


class Zeroed:
    def __init__(self, framework: Framework, gradients: Gradients) -> None:
        self._framework = framework
        self._tensors = [each.tensor for each in gradients.parameters]
        self._numbers = {
            id(p.tensor): n for n, p in enumerate(gradients.parameters) if not p.by_rows
        }
        self._flags = [0] * len(self._tensors)
        # Workers without passes miss the calls in those, so these go through the step's sum.
        self.in_passes: set[int] = set()
        self.part = Stateful(lambda: "".join(map(str, self._flags)), self._load)

    def _load(self, text: str) -> None:
        if len(text) == len(self._flags):
            self._flags = list(map(int, text))

    def on_zero_grad(self, tensors: Iterable[Tensor], leaves_zeros: bool, in_pass: bool) -> None:
        if not leaves_zeros and not self.in_passes and max(self._flags, default=0) < _ZEROED:
            return
        numbers = {self._numbers[id(each)] for each in tensors if id(each) in self._numbers}
        if in_pass:
            self.in_passes = self.in_passes | numbers if leaves_zeros else self.in_passes - numbers
            return
        for number in numbers:
            self._flags[number] = self._flags[number] | _ZEROED if leaves_zeros else 0

    def after_result(self, untouched: dict[int, bool]) -> None:
        """`untouched` says of each parameter without a gradient whether a pass has zeroed it."""
        self.in_passes = set()
        if not untouched and all(flags & _HAD for flags in set(self._flags)):
            return
        for number, tensor in enumerate(self._tensors):
            flags = self._flags[number]
            if number not in untouched:
                self._flags[number] = flags | _HAD
            elif flags & _HAD and (flags & _ZEROED or untouched[number]):
                self._framework.set_gradient(tensor, self._framework.zeros_like(tensor))
