"""Lets sequences share the KV pages of a common prefix, and keeps those of ended ones while there is room.

A client can see how much of its prompt was reused. If any common prefix counted, it could guess another's
prompt a token at a time. So tenants share nothing, and one tenant's sequences share only whole pages, or all
of an earlier prompt, or all of that and its reply.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from quantkit.runtime.cache.step import PAGE, PageTable, Step, pages_for


@dataclass(eq=False)
class _Node:
    """A page, known by its tokens and all before them. Nothing writes it while it is in the tree."""

    page: int
    tokens: tuple[int, ...]
    parent: "_Node | None"
    children: "dict[tuple[int, ...], _Node]" = field(default_factory=dict)
    users: int = 0
    ends: set[int] = field(default_factory=set)
    """After so many of its tokens, a prompt or a reply ended."""


@dataclass
class _Chain:
    """The pages that a sequence has in the tree."""

    root: _Node | None
    """None if it shares nothing."""
    prompt_length: int
    nodes: list[_Node]


class SharedPages(PageTable):
    """A sequence goes `begin`, then `extend` and `publish` for each step, then `end`.

    One whose tenant is None reuses nothing and leaves nothing.
    """

    def __init__(self, page_count: int, copy_page: Callable[[int, int], None]) -> None:
        super().__init__(page_count)
        self._copy_page = copy_page
        self._roots: WeakValueDictionary[Hashable, _Node] = WeakValueDictionary()  # gone with their last page
        self._chains: dict[Hashable, _Chain] = {}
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

    def known(self, tenant: Hashable, tokens: Sequence[int]) -> tuple[int, int]:
        """How many whole pages of `tokens` are computed, and how many of those are in use."""
        nodes = _whole_pages(root, tokens) if (root := self._roots.get(tenant)) else []
        return len(nodes), sum(node.users > 0 for node in nodes)

    def begin(
        self, sequence: Hashable, tenant: Hashable, tokens: Sequence[int], prompt_length: int, most: int
    ) -> int:
        """Start with up to `most` of `tokens` computed, and give that number. A page must be available."""
        root = None if tenant is None else self._roots.setdefault(tenant, _Node(-1, (), None))
        nodes, length = _longest_match(root, tokens) if root else ([], 0)
        length = min(length, most)
        whole = nodes[: length // PAGE]
        for node in whole:
            self._hold(node)
        pages = [node.page for node in whole]
        if length % PAGE:  # it will write the rest of that page, so it needs a copy
            self._make_room(1)
            pages += self._take(1)
            if pages[-1] != (source := nodes[len(whole)].page):
                self._copy_page(source, pages[-1])
        self._chains[sequence] = _Chain(root, prompt_length, whole)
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
        while chain.root and (start := len(chain.nodes) * PAGE) + PAGE <= self._lengths[sequence]:
            self._add(sequence, tokens[start : start + PAGE])

    def end(self, sequence: Hashable, tokens: Sequence[int] | None) -> None:
        """Without `tokens`, as after a failed step, what it has not published is dropped."""
        chain, length = self._chains[sequence], self._lengths[sequence]
        is_kept = chain.root and length >= chain.prompt_length
        if tokens and is_kept and (rest := tokens[len(chain.nodes) * PAGE : length]):
            self._add(sequence, rest).ends.add(len(rest))
        self._free += self._pages.pop(sequence)[len(chain.nodes) :]
        del self._lengths[sequence], self._chains[sequence]
        for node in reversed(chain.nodes):
            node.users -= 1
            if not node.users:
                self._idle[node] = None

    def _add(self, sequence: Hashable, tokens: Sequence[int]) -> _Node:
        chain, pages = self._chains[sequence], self._pages[sequence]
        index, parent = len(chain.nodes), chain.nodes[-1] if chain.nodes else chain.root
        assert parent
        own = _Node(pages[index], tuple(tokens), parent)
        node = parent.children.setdefault(own.tokens, own)
        if node is not own:  # another sequence computed the same
            self._free.append(own.page)
            pages[index] = node.page
        if index == chain.prompt_length // PAGE:
            node.ends.add(chain.prompt_length % PAGE)
        self._hold(node)
        chain.nodes.append(node)
        return node

    def _hold(self, node: _Node) -> None:
        node.users += 1
        self._idle.pop(node, None)

    def _make_room(self, pages: int) -> None:
        while len(self._free) < pages and self._idle:
            leaf, _ = self._idle.popitem(last=False)
            assert leaf.parent
            del leaf.parent.children[leaf.tokens]
            self._free.append(leaf.page)


def _whole_pages(node: _Node, tokens: Sequence[int]) -> list[_Node]:
    nodes = []
    for start in range(0, len(tokens) - PAGE + 1, PAGE):
        if not (child := node.children.get(tuple(tokens[start : start + PAGE]))):
            break
        nodes.append(node := child)
    return nodes


def _longest_match(root: _Node, tokens: Sequence[int]) -> tuple[list[_Node], int]:
    """The pages that hold the start of `tokens`, and how many tokens that is."""
    nodes = _whole_pages(root, tokens)
    length = len(nodes) * PAGE
    rest, children = tuple(tokens[length : length + PAGE]), (nodes[-1] if nodes else root).children.values()
    if ends := {end: node for node in children for end in node.ends if node.tokens[:end] == rest[:end]}:
        return [*nodes, ends[max(ends)]], length + max(ends)
    return nodes, length
