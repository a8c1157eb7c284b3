"""Finds out whether a model makes its gradients on other streams than the one that adds them."""

import contextlib
from collections.abc import Iterator

from paceline._frameworks.base import Framework, Tensor


class Streams:
    """Watches the first backward pass, since a hook on every parameter takes time."""

    def __init__(self, framework: Framework, parameters: list[Tensor]) -> None:
        self._framework, self._parameters = framework, parameters
        self._seen: set[int] = set()

    @property
    def is_only_current(self) -> bool:
        return self._framework.gpu is None or self._seen == {self._framework.stream()}

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        framework = self._framework
        if framework.gpu is None or self._seen:
            yield
            return
        with framework.during_backward(self._parameters, self._note):
            yield
        self._note()

    def _note(self) -> None:
        self._seen.add(self._framework.stream())

    def before_adding(self, gradients: list[Tensor | None]) -> None:
        """Another stream could otherwise reuse their memory while the library still reads it."""
        if not self.is_only_current:
            self._framework.record_stream([each for each in gradients if each is not None])
