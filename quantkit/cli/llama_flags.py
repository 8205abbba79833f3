"""Lets `serve` take llama-server's command line. Only a flag that would change results is refused."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click

from quantkit.cli.terminal import printable

_ALWAYS_SO = """--jinja -cb --cont-batching -kvu --kv-unified -kvo --kv-offload --no-context-shift --metrics
--slots --mmap --repack --embedding --embeddings --models-autoload --mmproj-offload --no-skip-chat-parsing
--no-reasoning-preserve -no-ag --no-agent --no-ui-mcp-proxy --no-webui-mcp-proxy"""
# They bear on speed, memory, logs or llama-server's own page.
_HINTS = """--no-jinja -nocb --no-cont-batching -no-kvu --no-kv-unified -nkvo --no-kv-offload --mlock
--no-mmap -nr --no-repack --no-host -dio --direct-io -ndio --no-direct-io --perf
--no-perf -e --escape --no-escape --check-tensors --log-disable --log-jsonl --no-log-jsonl --log-prefix
--no-log-prefix --log-timestamps --no-log-timestamps -bs --backend-sampling --cache-idle-slots
--no-cache-idle-slots --no-mmproj-offload --reuse-port --cors-credentials --no-cors-credentials --props
--no-slots --media-allow-private-urls --no-models-autoload --ui-mcp-proxy-allow-private-urls
--allow-unauthenticated-tools --tts-use-guide-tokens --spec-default --spec-draft-cpu-moe -cmoed
--cpu-moe-draft --spec-draft-backend-sampling --no-spec-draft-backend-sampling"""
_HINTS_WITH_VALUES = """-C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb --cpu-mask-batch -Crb
--cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch --keep --rpc -lm --load-mode -lzm --lazy-mode
--numa --moe-cache-cpu-share -ncffn --n-cpu-ffn -sm --split-mode -mg --main-gpu
-fitc --fit-ctx -dt --defrag-thold --log-file -lv --verbosity --log-verbosity --log-prompts-dir
--adaptive-decay -lcs --lookup-cache-static -lcd --lookup-cache-dynamic --kv-unified-per-slot -cms
--checkpoint-min-step -cpent --checkpoint-every-n-tokens -mmdev --mmproj-device --mtmd-batch-max-tokens
--video-fps --video-timestamp-interval --video-ffmpeg-dir --tags --path --cors-methods --cors-headers
--ui-config --webui-config --ui-config-file --webui-config-file --tools-runtime --connect-code --threads-http
--cache-reuse --media-path --models-memory-margin -sps --slot-prompt-similarity
--tts-lang --tts-voice -ctkd -ctvd -td -tbd -Cd -Crd -Cbd -otd -ncmoed -devd -cd"""
_DRAFTING = re.compile(r"--(?:spec-(?!synth|replace)|draft-)[\w-]+|--[\w-]+-draft")  # these have values too
_SWITCHES = ("-fa", "--flash-attn", "-fit", "--fit", "--log-colors")
"""Hints whose value can be left out."""
_ON = ("on", "1", "true", "enabled", "auto", "-1")
_OFF = ("off", "0", "false", "disabled")


class _Refused(NamedTuple):
    flags: str
    why: str
    neutral: float | str | None = None
    """The one value that is accepted."""


_REFUSED = (
    _Refused("--context-shift", "a reply always ends when the context is full"),
    _Refused(
        "--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast", "the file sets it", -1
    ),
    _Refused("--override-kv", "`quantkit edit` changes a file's keys"),
    _Refused(
        "--control-vector --control-vector-scaled --control-vector-layer-range", "no control vectors apply"
    ),
    _Refused("--lora-init-without-apply", "an adapter applies to all requests"),
    _Refused("--adaptive-target", "there is no adaptive-p sampler", -1),
    _Refused("-sp --special", "replies leave out control tokens"),
    _Refused("--skip-chat-parsing", "calls are always parsed; --reasoning-format none leaves reasoning"),
    _Refused("--reasoning-preserve", "the template decides what it keeps, by --chat-template-kwargs"),
    _Refused("--image-min-tokens", "the projector sets an image's least size", -1),
    _Refused("--embd-normalize", "vectors have length 1, unless a request says otherwise", 2),
    _Refused("--api-prefix", "routes start at /", ""),
    _Refused("--spec-synth-len --spec-synth-rates", "every token is the model's own"),
    _Refused("-mu --model-url -dr --docker-repo -mmu --mmproj-url", "models come from files or from the hub"),
    _Refused("--ple --shard", "shards lie beside the model's first file"),
    _Refused("--models-preset", "all models run with the same flags"),
    _Refused("-mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v", "replies are text"),
    _Refused(
        "--tools -ag --agent --mcp-servers-config --mcp-servers-json --ui-mcp-proxy --webui-mcp-proxy "
        "--connect",
        "the server runs no tools and reaches no other",
    ),
    _Refused(
        "--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default "
        "--fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default "
        "--gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default",
        "-hf names a model",
    ),
    _Refused(
        "--usage --version --license -cl --cache-list --completion-bash --list-devices",
        "`quantkit --help` lists the commands for that",
    ),
)
_REFUSALS = {flag: refused for refused in _REFUSED for flag in refused.flags.split()}
# How llama.cpp spells "the default", or "no limit", for our own options.
_DEFAULTS = {
    **dict.fromkeys(("-t", "--threads", "-tb", "--threads-batch"), ("-1", "0")),
    **dict.fromkeys(("-n", "--predict", "--n-predict"), ("-2",)),
    **dict.fromkeys(("--rope-freq-base", "--rope-freq-scale", "--yarn-orig-ctx"), ("0", "0.0")),
    "--image-max-tokens": ("-1",),
}


class LlamaServerCommand(click.Command):
    """click alone would read an unknown `-sm` as `-s m`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own, hints = self.sorted_out(ctx, args)
        if hints:
            names = printable(" ".join(dict.fromkeys(hints)))
            logging.getLogger("quantkit").warning("Ignoring what bears on no reply: %s", names)
        return super().parse_args(ctx, own)

    def sorted_out(self, ctx: click.Context, args: Sequence[str]) -> tuple[list[str], list[str]]:
        """The arguments as click is to read them, and the flags that are only hints."""
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        own = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
        kept, hints, rest = [], [], list(args)
        while rest and rest[0] != "--":
            word = rest.pop(0)
            flag, equals, attached = word.partition("=")
            flag = flag.replace("_", "-") if flag.startswith("--") else flag  # as llama.cpp does
            flag = "--device" if flag == "-dev" else flag
            if not word.startswith("-") or (word[:2] in own and re.fullmatch(r"-\w[0-9]+", word)):
                kept.append(word)
                continue
            takes_value = not own[flag].is_flag if flag in own else _takes_value(flag, rest)
            value = attached if equals else rest.pop(0) if takes_value and rest else None
            if flag in own:
                kept += _own(flag, value, takes_value)
            elif _is_hint(flag, value, ctx):
                hints.append(flag)
        return kept + rest, hints


def _own(flag: str, value: str | None, takes_value: bool) -> Iterator[str]:
    if value is None or not takes_value:
        yield flag if value is None else f"{flag}={value}"
    elif value not in _DEFAULTS.get(flag, ()):
        if flag == "--device":  # llama.cpp's lists, such as CUDA0,CUDA1
            value = re.sub(r"(?i)^cuda\d+(,cuda\d+)+$", "cuda", re.sub(r"(?i)^cuda(\d+)$", r"cuda:\1", value))
        yield from (flag, {("--device", "none"): "cpu", ("--top-k", "-1"): "0"}.get((flag, value), value))


def _takes_value(flag: str, rest: list[str]) -> bool:
    if flag in _SWITCHES:
        return bool(rest) and rest[0].lower() in _ON + _OFF
    if flag in _REFUSALS:
        return _REFUSALS[flag].neutral is not None
    return flag in _HINTS_WITH_VALUES.split() or (
        flag not in _HINTS.split() and bool(_DRAFTING.fullmatch(flag))
    )


def _is_hint(flag: str, value: str | None, ctx: click.Context) -> bool:
    """False if it asks for what is always so. Raises if it cannot be accepted."""
    if flag in _ALWAYS_SO.split() or (flag in _SWITCHES and (value or "on").lower() in _ON):
        return False
    if flag in (*_HINTS.split(), *_HINTS_WITH_VALUES.split(), *_SWITCHES) or _DRAFTING.fullmatch(flag):
        return True
    if not (refused := _REFUSALS.get(flag)):
        raise click.UsageError(printable(f"There is no flag {flag}. Check its spelling."), ctx)
    if value is not None and re.sub(r"\.0*$", "", value) == str(refused.neutral):
        return False
    asked = flag if value is None else f"{flag} {value}"
    raise click.UsageError(
        printable(f"{asked} is not supported: in quantkit, {refused.why}. Leave it out."), ctx
    )
