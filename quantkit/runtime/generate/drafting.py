"""Decides what to draft for a step, so that it yields the most tokens a second.

A draft only adds rows to a step. Each token is still sampled from the model's own logits, one after another,
and a row is used only if the tokens before it were the ones chosen.
"""

from collections.abc import Hashable, Mapping
from time import perf_counter
from typing import TypeAlias

import numpy as np

from quantkit.errors import ContextFullError, DeviceMemoryError
from quantkit.reference.shortlists import Request
from quantkit.runtime.cache.handover import Handover
from quantkit.runtime.generate.guessers import Guesser, HeadGuesser, ModelGuesser
from quantkit.runtime.generate.pace import Account, Costs
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.generate.stream import Guess, Stream
from quantkit.runtime.instance import Instance
from quantkit.runtime.options.drafting import LOOKUP, MOST_DRAFTED

_NETWORK = "network"
_MOST_ROWS = 64
_MOST_GPU_ROWS = 16  # a full GPU has room for only a few rows of logits
_MARGIN = 1.04  # a forecast must beat a plain step by this
_FIRST_MARGIN = 1.1  # and by this too, if it rests on no guess for this reply and a prompt must be read
_HORIZON = 128  # tokens in which a draft model has to earn back its reading of the prompt
_TRIAL_SHARE = 0.005  # of the time, for seeing whether a network that did not pay does now
_USUAL_LAG = 2
_CONFIDENCE_STEPS = 4
_PATIENCE, _REST = 8, 4  # after so many steps with no draft, one in so many looks for any
_LOOKAHEADS = (1, 3, 7)

_Chances: TypeAlias = Mapping[Stream, list[float]]


def _hoped(odds: Mapping[Stream, tuple[list[float], float]], count: int) -> _Chances:
    """The chances so far, and those of so many more guesses, each with the usual one."""
    return {
        stream: own + [min(own, default=1) * usual ** (n + 1) for n in range(count)]
        for stream, (own, usual) in odds.items()
    }


class Drafter:
    """For one thread, and a loaded model. A step that it joins is `drafts`, the step, `took` and `accept`."""

    def __init__(self, model: Instance, rows: int = _MOST_ROWS) -> None:
        self._options, self._is_exact, self._has_state = model.drafting, model.is_exact, model.state_slots > 0
        self._most_rows = min(
            _MOST_ROWS if self._is_exact else _MOST_GPU_ROWS, model.loaded_plan().rows, rows
        )
        self._vocabulary = model.architecture.vocabulary
        self._guesser: Guesser | None = None
        if model.draft_model:
            self._guesser = ModelGuesser(model.draft_model, model)
        elif model.head:
            self._guesser = HeadGuesser(model.head)
        self.needs_pages = model.head is not None
        """Whether each stream must be given its `sequence`, with pages for its draft."""
        self._costs, self._guess_costs, self._account = Costs(), Costs(), Account()
        self._replies = self._rows = 1
        self._guess_seconds, self._plain_steps = 0.0, 0

    def stream(
        self, tokens: list[int], sampling: Sampling, tenant: Hashable = "", most: int | None = None
    ) -> Stream | None:
        """Drafts depend on the clock. Where they could round a repeatable reply, they must be asked for."""
        options = self._options
        is_repeatable = sampling.seed is not None or sampling.temperature == 0
        if is_repeatable and not (self._is_exact or options.is_asked_for or most):
            return None
        most = min(next(n for n in (most, options.most, MOST_DRAFTED) if n is not None), MOST_DRAFTED)
        looks_up = options.allows(LOOKUP)
        self._account.begin()
        self._plain_steps = 0
        return (
            Stream(tokens, most, tenant, sampling.temperature, looks_up=looks_up)
            if most and (looks_up or self._guesser)
            else None
        )

    def sits_out(self) -> bool:
        """Whether to leave it out of this step. Even looking for guesses shows in a small model's speed."""
        sits_out = self.will_sit_out
        self._plain_steps += 1
        return sits_out

    @property
    def will_sit_out(self) -> bool:
        return self._plain_steps >= _PATIENCE and (self._plain_steps + 1) % _REST > 0

    def drafts(self, rooms: Mapping[Stream, int], replies: int, rows: int) -> dict[Stream, list[int]]:
        """For a step that has so many rows without them. A room is the most that a stream can use."""
        self._replies, self._rows, self._guess_seconds = replies, rows, 0.0
        may_draft = self._account.is_open and self._costs.knows(replies) and rows < self._most_rows
        guesses = {}
        for stream, room in rooms.items():
            stream.learn()
            guesses[stream] = stream.looked_up(min(room, stream.most if may_draft else 1))
        if not (may_draft and (self._guesser or any(guesses.values()))):
            return {}
        chances = {stream: stream.chances(own) for stream, own in guesses.items()}
        if self._guesser:
            self._guesser.keep_only(rooms)
            for stream, own in self._guessed(self._guesser, rooms, chances).items():
                stream.watch(own, _NETWORK)
                if sum(likely := stream.chances(own)) > sum(chances[stream][: len(own)]):
                    guesses[stream], chances[stream] = own, likely
        drafts = {}
        for stream, count in self._best(chances, 0.0)[1].items():
            if count >= self._options.least:
                drafts[stream] = [guess.token for guess in guesses[stream][:count]]
                stream.drafted, self._plain_steps = stream.drafted + count, 0
        return drafts

    def took(self, rows: int, seconds: float) -> None:
        extra = 0.0
        if (rows > self._replies or self._guess_seconds) and self._costs.knows(self._replies):
            plain = self._costs.least(self._replies)
            # A step that took longer than its rows would one by one was held up by something else.
            extra = min(seconds / plain, rows) - 1 + self._guess_seconds / plain
        self._account.step(extra)
        self._costs.add(rows, seconds)

    def accept(self, stream: Stream, count: int) -> None:
        stream.accepted += count
        self._account.save(count / self._replies)

    def _best(self, chances: _Chances, guess_seconds: float) -> tuple[float, dict[Stream, int]]:
        """The most tokens a second, and the lengths of the drafts that give it."""
        rows, tokens, replayed = self._rows, float(self._replies), 0.0
        best, chosen, counts = _MARGIN * tokens / (self._costs(rows) + guess_seconds), {}, dict[Stream, int]()
        offers = [(chance, stream) for stream, own in chances.items() for chance in own]
        offers.sort(key=lambda offer: -offer[0])
        for chance, stream in offers[: self._most_rows - rows]:
            count = counts[stream] = counts.get(stream, 0) + 1
            rows, tokens = rows + 1, tokens + chance
            seconds = self._costs(rows)
            if self._has_state:  # the right part of a draft that fails is computed again
                replayed += (count - 1) * (chances[stream][count - 2] - chance)
                seconds += replayed * (seconds - self._costs(self._rows)) / (rows - self._rows)
            if (rate := tokens / (seconds + guess_seconds)) > best and count >= self._options.least:
                best, chosen = rate, dict(counts)
        return best, chosen

    def _guess_cost(self, guesser: Guesser, rows: int) -> float:
        is_measured = self._guess_costs.is_settled
        return self._guess_costs(rows) if is_measured else guesser.usual_cost * self._costs(rows)

    def _guessed(
        self, guesser: Guesser, rooms: Mapping[Stream, int], looked_up: _Chances
    ) -> dict[Stream, list[Guess]]:
        """Has the network guess one token after another, for as long as a further one is expected to pay."""
        lags, usual, plain = {}, {}, self._costs(self._replies)
        for stream, room in rooms.items():
            stream.idle += plain
            usual[stream] = stream.chance(_NETWORK, stream.usual_chance)
            is_wanted = min(room, stream.most) > 0 and usual[stream] > max(looked_up[stream], default=0)
            is_wanted &= stream.is_read or self._account.may_borrow
            if is_wanted and (lag := guesser.lag(stream, min(room, stream.most))):
                lags[stream] = lag
        guesses: dict[Stream, list[Guess]] = {stream: [] for stream in lags}
        chances, going, spent = dict(looked_up), list(lags), 0.0
        while going:
            is_first = not guesses[going[0]]
            rows = sum(lags.values()) if is_first else len(going)
            # A long lag is paid once, for all the steps to come.
            whole = self._guess_cost(guesser, rows)
            each = self._guess_cost(guesser, min(rows, _USUAL_LAG * len(going)))
            seconds = spent + each + (whole - each) / min(_HORIZON, max(map(rooms.__getitem__, going)))
            odds = {stream: ([] if is_first else chances[stream], usual[stream]) for stream in going}
            left = max(min(rooms[stream], stream.most) for stream in going) - len(guesses[going[0]])
            # The first extra row of a step often costs the most, so longer drafts are weighed too.
            later = self._guess_cost(guesser, len(going))
            counts = {min(max(count, self._options.least), left) for count in _LOOKAHEADS}
            rates = (self._best({**chances, **_hoped(odds, n)}, seconds + (n - 1) * later)[0] for n in counts)
            is_trial = is_first and _TRIAL_SHARE * min(stream.idle for stream in going) > whole
            margin = 1 if any(stream.is_read for stream in going) else _FIRST_MARGIN
            if not (is_trial or max(rates) > margin * self._best(chances, spent)[0]):
                break
            if not (fresh := self._next(guesser, {stream: guesses[stream] for stream in going}, rows, each)):
                break
            spent += each
            for stream, guess in fresh.items():
                guesses[stream].append(guess)
                chances[stream] = stream.chances(guesses[stream])
            going = [stream for stream in fresh if len(guesses[stream]) < min(rooms[stream], stream.most)]
        return guesses

    def _next(
        self, guesser: Guesser, drafts: Mapping[Stream, list[Guess]], rows: int, usual_seconds: float
    ) -> dict[Stream, Guess]:
        start, fresh, is_reading = perf_counter(), {}, not all(stream.is_read for stream in drafts)
        try:
            best = self._likeliest(guesser, drafts)
        except (ContextFullError, DeviceMemoryError):  # these replies go on with no drafts
            for stream in drafts:
                stream.most = 0
            return {}
        for stream, (token, total) in zip(drafts, best, strict=True):
            stream.idle, stream.is_read = 0.0, True
            if total and (confidence := 1 / total) >= self._options.least_probability:
                level = min(int(confidence * _CONFIDENCE_STEPS), _CONFIDENCE_STEPS - 1)
                usual = stream.chance(_NETWORK, stream.usual_chance)
                fresh[stream] = Guess(token, (_NETWORK, level), (confidence + usual) / 2)
        self._guess_costs.add(rows, seconds := perf_counter() - start)
        reading = max(seconds - usual_seconds, 0) if is_reading else 0
        self._account.borrow(reading / self._costs(self._replies))
        self._guess_seconds += seconds - reading
        return fresh

    def _likeliest(self, guesser: Guesser, drafts: Mapping[Stream, list[Guess]]) -> list[tuple[int, float]]:
        """Each one's next token, and one over its probability. NaN leaves 0 for that."""
        handover, best = Handover(), []
        logits = guesser.logits(
            {one: [guess.token for guess in own] for one, own in drafts.items()}, handover
        )
        if card := handover.logits:
            card.ask([Request(1, min(card.width, self._vocabulary))] * card.rows)
            return [(each.token, each.total if each.is_finite else 0) for each in card.shortlists() if each]
        for row in logits[:, : self._vocabulary]:
            token = int(row.argmax())  # tokens far behind it add nothing to the sum
            best.append((token, float(np.exp(row[row > row[token] - 8] - row[token]).sum())))
        return best
