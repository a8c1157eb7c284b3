"""Tells whether the script reads an attribute's present value, or assigns it first."""

from typing import Any

from paceline._replica.attributes import Attribute

_NONE = object()


class Probe:
    """A descriptor that stands in the module's class until `close`. It passes every access on."""

    def __init__(self, attribute: Attribute) -> None:
        self.attribute = attribute
        self.was_read = self.was_assigned = False
        self._class, self._key, self._old = type(attribute.owner), attribute.key, attribute.value
        self._hidden = vars(self._class).get(self._key, _NONE)
        self._default = getattr(self._class, self._key, _NONE)
        setattr(self._class, self._key, self)

    def close(self) -> None:
        self.was_assigned |= self.attribute.value is not self._old
        if self._hidden is _NONE:
            delattr(self._class, self._key)
        else:
            setattr(self._class, self._key, self._hidden)

    def __get__(self, module: Any, _: object = None) -> Any:
        if module is self.attribute.owner and not self.was_assigned:
            # Paddle assigns a tensor without a call of __set__().
            self.was_read |= self.attribute.value is self._old
        if module is not None and self._key in module.__dict__:
            return module.__dict__[self._key]
        if self._default is _NONE:
            # This leads on to the module's __getattr__(), which finds its buffers.
            raise AttributeError(self._key)
        return self._default

    def __set__(self, module: Any, value: Any) -> None:
        self.was_assigned |= module is self.attribute.owner
        module.__dict__[self._key] = value

    def __delete__(self, module: Any) -> None:
        del module.__dict__[self._key]
