"""Lets sequences share the KV pages of a common prefix, and keeps those of ended ones while there is room."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from quantkit.runtime.step import PAGE, PageTable, Step, pages_for


@dataclass(eq=False)
class _Node:
    """A page, known by its tokens and all before them. Nothing writes it while it is in the tree."""

    page: int
    tokens: tuple[int, ...]
    parent: "_Node | None"
    children: "dict[tuple[int, ...], _Node]" = field(default_factory=dict)
    users: int = 0


class SharedPages(PageTable):
    """A sequence goes `begin`, then `extend` and `publish` for each step, then `end`."""

    def __init__(self, page_count: int, copy_page: Callable[[int, int], None]) -> None:
        super().__init__(page_count)
        self._copy_page = copy_page
        self._root = _Node(-1, (), None)
        self._chains: dict[Hashable, list[_Node]] = {}
        # A page falls idle after its children, so the oldest is always a leaf.
        self._idle: OrderedDict[_Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def length(self, sequence: Hashable) -> int:
        return self._lengths.get(sequence, 0)

    def lacking(self, sequence: Hashable, length: int) -> int:
        """The pages that it would take to reach `length`."""
        return pages_for(length) - len(self._pages[sequence])

    def known(self, tokens: Sequence[int]) -> tuple[int, int]:
        """How many whole pages of `tokens` are computed, and how many of those are in use."""
        chain = self._match(tokens)
        return len(chain), sum(node.users > 0 for node in chain)

    def begin(self, sequence: Hashable, tokens: Sequence[int]) -> int:
        """Start with as many of `tokens` as are computed, and give that number. A page must be available."""
        self._chains[sequence] = chain = self._match(tokens)
        for node in chain:
            self._hold(node)
        pages, length = [node.page for node in chain], len(chain) * PAGE
        # It will write the rest of the next page, so what is known of that must be a copy.
        rest, siblings = tokens[length : length + PAGE], self._last(chain).children.values()
        source = max(siblings, key=lambda node: _common(node.tokens, rest), default=None)
        if source and (common := _common(source.tokens, rest)):
            self._make_room(1)
            pages += self._take(1)
            if pages[-1] != source.page:
                self._copy_page(source.page, pages[-1])
            length += common
        self._pages[sequence], self._lengths[sequence] = pages, length
        return length

    def extend(self, additions: Mapping[Hashable, Sequence[int]], logit_rows: Sequence[int]) -> Step:
        self._make_room(
            sum(self.lacking(name, self.length(name) + len(new)) for name, new in additions.items())
        )
        return super().extend(additions, logit_rows)

    def publish(self, sequence: Hashable, tokens: Sequence[int]) -> None:
        """Offer others the pages that its steps have filled."""
        chain = self._chains[sequence]
        while (start := len(chain) * PAGE) + PAGE <= self._lengths[sequence]:
            self._add(sequence, tokens[start : start + PAGE])

    def end(self, sequence: Hashable, tokens: Sequence[int] | None) -> None:
        """Without `tokens`, as after a failed step, what it has not published is dropped."""
        chain = self._chains[sequence]
        if tokens and (rest := tokens[len(chain) * PAGE : self._lengths[sequence]]):
            self._add(sequence, rest)
        self._free += self._pages.pop(sequence)[len(chain) :]
        del self._lengths[sequence], self._chains[sequence]
        for node in reversed(chain):
            node.users -= 1
            if not node.users:
                self._idle[node] = None

    def _match(self, tokens: Sequence[int]) -> list[_Node]:
        chain: list[_Node] = []
        for start in range(0, len(tokens) - PAGE + 1, PAGE):
            if not (node := self._last(chain).children.get(tuple(tokens[start : start + PAGE]))):
                break
            chain.append(node)
        return chain

    def _last(self, chain: list[_Node]) -> _Node:
        return chain[-1] if chain else self._root

    def _add(self, sequence: Hashable, tokens: Sequence[int]) -> None:
        chain, pages = self._chains[sequence], self._pages[sequence]
        own = _Node(pages[len(chain)], tuple(tokens), self._last(chain))
        node = self._last(chain).children.setdefault(own.tokens, own)
        if node is not own:  # another sequence computed the same
            self._free.append(own.page)
            pages[len(chain)] = node.page
        self._hold(node)
        chain.append(node)

    def _hold(self, node: _Node) -> None:
        node.users += 1
        self._idle.pop(node, None)

    def _make_room(self, pages: int) -> None:
        while len(self._free) < pages and self._idle:
            leaf, _ = self._idle.popitem(last=False)
            assert leaf.parent
            del leaf.parent.children[leaf.tokens]
            self._free.append(leaf.page)


def _common(some: Sequence[int], others: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(some, others, strict=False)) if a != b)
    return next(differences, min(len(some), len(others)))
