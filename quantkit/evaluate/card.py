"""A comparison as Markdown for a model card: the table, and how its figures came about."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from quantkit.evaluate.comparison import DECODE_TOKENS, PROMPT_TOKENS, Row, scored_tokens

_PLAIN_NAME = re.compile(r"[\w.,+:/@()=-]+( [\w.,+:/@()=-]+)*")
_HEADINGS = ("Size", "Bits per weight", "Mean KL", "99th percentile KL", "Worst chunk KL", "Same top token")


@dataclass(frozen=True)
class Report:
    rows: Sequence[Row]
    """The base's is the first."""
    texts: Sequence[str]
    """The names of the user's files."""
    model_written: bool
    chunks: int
    context: int
    repetitions: int
    options: Sequence[str]
    """Those that bear on the figures, as they were given."""
    version: str


def size_unit(rows: Sequence[Row]) -> tuple[str, int]:
    """In powers of 1000, as the hub shows sizes."""
    return ("GB", 10**9) if min(row.size_bytes for row in rows) >= 10**9 else ("MB", 10**6)


def markdown(report: Report, plot_name: str | None) -> str:
    parts = [_table(report), _method(report)]
    if plot_name:
        parts.insert(1, f"![The table's figures against file size]({quote(plot_name, errors='replace')})")
    return "\n\n".join(parts)


def _table(report: Report) -> str:
    unit, scale = size_unit(report.rows)
    lines = [["File", *_HEADINGS, *["Prompt tokens/s", "Decode tokens/s"] * bool(report.repetitions)]]
    for row in report.rows:
        cells = [_code(row.name), f"{row.size_bytes / scale:,.2f} {unit}", f"{row.bits_per_weight:.2f}"]
        if found := row.divergence:
            places = 4 if found.kl_mean >= 0.01 else 6
            cells += [
                f"{found.kl_mean:.{places}f} ± {found.kl_mean_error:.{places}f}",
                f"{found.kl_p99:.{places}f}",
                f"{found.kl_worst_chunk:.{places}f}",
                f"{100 * found.top1_agreement:.1f} ± {100 * found.top1_agreement_error:.1f} %",
            ]
        else:
            cells += ["(base)", "", "", ""]
        speeds = (row.prompt_tokens_per_s, row.decode_tokens_per_s)
        lines.append(cells + [f"{speed:,.1f}" for speed in speeds if speed is not None])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, [":".ljust(widths[0], "-"), *(":".rjust(width, "-") for width in widths[1:])])
    return "\n".join(
        f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])} |"
        for first, *rest in lines
    )


def _method(report: Report) -> str:
    texts = [*map(_code, report.texts)]
    if report.model_written:
        texts.append(
            "text that the base model wrote, from other prompts and seeds than quantkit calibrates on"
        )
    machines: dict[str, list[str]] = {}
    for row in report.rows:
        machines.setdefault(_escaped(row.machine), []).append(_code(row.name))
    places = [f"{machine} for {', '.join(names)}" for machine, names in machines.items()]
    lines = [
        f"Method: KL divergence from {_code(report.rows[0].name)} in nats, with llama-perplexity's chunks. "
        "Lower is better; ± is a standard error. The worst chunk is the highest mean of any one chunk.",
        f"Text: {'; '.join(texts)}. {report.chunks:,} chunk(s) of {report.context:,} tokens, of which the "
        f"second halves are scored: {scored_tokens(report.chunks, report.context):,} tokens.",
        f"Machine: quantkit {report.version} on {'; '.join(places if len(places) > 1 else machines)}"
        + (f", with {' '.join(map(_code, report.options))}." if report.options else "."),
    ]
    if report.repetitions:
        prompt, decode = (min(report.context, count) for count in (PROMPT_TOKENS, DECODE_TOKENS))
        lines.append(
            f"Speed: the median of {report.repetitions} run(s) of a prompt of {prompt} tokens, and of "
            f"decoding {decode}, each from an empty cache."
        )
    return "\n".join(f"- {line}" for line in lines)


def _code(name: str) -> str:
    """Backticks would not keep every name from ending its cell."""
    return f"`{name}`" if _PLAIN_NAME.fullmatch(name) else f"<code>{_escaped(name)}</code>"


def _escaped(text: str) -> str:
    return re.sub(r"[^\w .,()-]|_", lambda found: f"&#{ord(found[0])};", text)
