"""One file for each family of checkpoints, and the table that finds it."""

from quantkit.convert.architecture import Architecture
from quantkit.convert.architectures import bailing, deepseek, gemma, granite, llama, qwen
from quantkit.convert.settings import Settings
from quantkit.errors import UnsupportedError

# The class that config.json names, and the model_type that stands for it where no class is named.
_TABLE = [
    ("LlamaForCausalLM", "llama", llama.LLAMA),
    ("MistralForCausalLM", "mistral", llama.MISTRAL),
    ("MixtralForCausalLM", "mixtral", llama.MIXTRAL),
    ("Qwen2ForCausalLM", "qwen2", qwen.QWEN2),
    ("Qwen3ForCausalLM", "qwen3", qwen.QWEN3),
    ("Qwen3MoeForCausalLM", "qwen3_moe", qwen.QWEN3_MOE),
    ("Gemma3ForCausalLM", "gemma3_text", gemma.GEMMA3),
    ("Gemma3ForConditionalGeneration", "gemma3", gemma.GEMMA3),
    ("GraniteMoeForCausalLM", "granitemoe", granite.GRANITE_MOE),
    ("GraniteMoeSharedForCausalLM", "granitemoeshared", granite.GRANITE_MOE),
    ("BailingMoeV2ForCausalLM", None, bailing.BAILING_MOE2),  # its model_type is also the first version's
    ("DeepseekV2ForCausalLM", "deepseek_v2", deepseek.DEEPSEEK_V2),
    ("DeepseekV3ForCausalLM", "deepseek_v3", deepseek.DEEPSEEK_V3),
]


def architecture_of(config: Settings) -> Architecture:
    classes = config.get("architectures", list, None) or [config.get("model_type", str, "unnamed")]
    name = str(classes[0])
    for class_name, model_type, architecture in _TABLE:
        if name.lower() in (class_name.lower(), model_type):
            if not architecture.ships_code and "AutoModelForCausalLM" in config.get("auto_map", dict, {}):
                raise config.unsupported("model code of its own (auto_map)")
            return architecture
    raise UnsupportedError(
        f"{config.path} has the architecture {name[:100]!r}; quantkit converts "
        f"{', '.join(row[0] for row in _TABLE)}. Use a GGUF file of this model from its publisher."
    )
