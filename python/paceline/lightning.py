"""A strategy for Lightning that survives faults. Importing it registers the name "paceline"."""

from paceline._lightning.package import pl as _pl
from paceline._lightning.strategy import PacelineStrategy

__all__ = ["PacelineStrategy"]

_pl.strategies.StrategyRegistry.register(
    PacelineStrategy.strategy_name,
    PacelineStrategy,
    description="Data-parallel training that survives faults",
    override=True,
)
