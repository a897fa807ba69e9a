"""Lists and deduplicates the graph that components form by using one another."""

from collections.abc import Iterable
from typing import Any

from trajkern.detectors.framework.component import Component, ComponentType


def all_components(roots: Iterable[Component]) -> list[Component]:
    """Returns the roots and every component that they use, each once and after those that it uses."""
    seen: dict[Component, None] = {}

    def visit(components: Iterable[Component]) -> None:
        for component in components:
            if component not in seen:
                visit(component.used.values())
                seen[component] = None

    visit(roots)
    return list(seen)


def dependency_depth(component: Component) -> int:
    """Returns the number of components in the longest chain of uses that starts at this one."""
    return 1 + max(map(dependency_depth, component.used.values()), default=0)


def deduplicate(roots: Iterable[ComponentType]) -> list[ComponentType]:
    """Rewires the graph so that equal components are one object, and returns the object for each root."""
    known: dict[tuple[Any, ...], Any] = {}

    def visit(component: Component) -> Any:
        kept = known.setdefault(component.identity(), component)
        if kept is component:
            component.__dict__.update({name: visit(child) for name, child in component.used.items()})
        else:
            kept.absorb(component)
        return kept

    return [visit(root) for root in roots]
