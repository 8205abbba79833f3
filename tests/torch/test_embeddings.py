"""Converted embedding models and rerankers, against transformers' own code and tokenizers."""

import numpy as np
import pytest

import quantkit
from tests.convert.checkpoints import byte_level_tokenizer, write_json
from tests.embed.checkpoints import write_modules, write_unigram, write_word_piece
from tests.embed.models import TEXTS, cosines
from tests.embed.oracle import their_results
from tests.kernels.harness import nmse

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

F16_CACHE_NMSE = 1e-5
_SIZES = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 300}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32}


def write_bytes(folder):
    write_json(folder / "tokenizer.json", byte_level_tokenizer())


def saved(folder, kind, write_tokenizer, **settings):
    """Biases and gains are random too."""
    build = getattr(transformers, kind)
    model = build(build.config_class(**_SIZES | settings)).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight += 0.15 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def their_tokenizer(folder):
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 10, "query_pre_attn_scalar": 32}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], **_DECODER}
ARCHITECTURES = {
    "BertModel": "bert",
    "XLMRobertaModel": "bert",
    "NomicBertModel": "nomic-bert",
    "Gemma3TextModel": "gemma-embedding",
    "Qwen3Model": "qwen3",
}
_RANDOM = np.random.default_rng(0)
_UP, _DOWN = _RANDOM.normal(0, 0.1, (96, 64)), _RANDOM.normal(0, 0.1, (64, 96))


@pytest.mark.parametrize(
    ("kind", "write_tokenizer", "settings", "pooling", "dense"),
    [
        ("BertModel", write_word_piece, {}, "cls_token", [(_UP, _UP[:, 0], "Tanh")]),
        ("XLMRobertaModel", write_unigram, {"type_vocab_size": 1}, "mean_tokens", []),
        ("NomicBertModel", write_word_piece, {}, "mean_tokens", []),
        (
            "Gemma3TextModel",
            write_bytes,
            _GEMMA,
            "mean_tokens",
            [(_UP, None, "Identity"), (_DOWN, None, "Identity")],
        ),
        ("Qwen3Model", write_bytes, _DECODER, "lasttoken", []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_vectors(kind, write_tokenizer, settings, pooling, dense, tmp_path, llama_cpp):
    theirs, texts = saved(tmp_path / "m", kind, write_tokenizer, **settings), TEXTS[:3]
    write_modules(tmp_path / "m", pooling, 100, dense)
    ours = quantkit.load(f"{tmp_path / 'm'}:F32", backend="reference")
    assert (ours.context, quantkit.open(f"{tmp_path / 'm'}:F32").architecture) == (100, ARCHITECTURES[kind])
    vectors = ours.embed(texts, normalize=False)
    for text, got in zip(texts, vectors, strict=True):
        ids = (
            ours.tokenizer.encode(text)
            if write_tokenizer is write_bytes
            else their_tokenizer(tmp_path / "m").encode(text)
        )
        states = theirs(torch.tensor([ids])).last_hidden_state[0].numpy()
        want = {"cls_token": states[0], "mean_tokens": states.mean(0), "lasttoken": states[-1]}[pooling]
        for weight, bias, activation in dense:
            want = np.tanh(weight @ want + bias) if activation == "Tanh" else weight @ want
        assert nmse(got, want) < F16_CACHE_NMSE
    if kind != "BertModel":  # for which llama.cpp has no dense modules
        path = quantkit.open(f"{tmp_path / 'm'}:F32").path
        assert cosines(vectors[0], their_results(llama_cpp, path, texts[:1], 64)[0]) > 0.9999


@pytest.mark.parametrize(
    ("kind", "write_tokenizer", "types"), [("Bert", write_word_piece, 2), ("XLMRoberta", write_unigram, 1)]
)
def test_a_cross_encoders_scores(kind, write_tokenizer, types, tmp_path):
    folder = tmp_path / "m"
    theirs = saved(
        folder, f"{kind}ForSequenceClassification", write_tokenizer, num_labels=1, type_vocab_size=types
    )
    pairs = their_tokenizer(folder)(["the town"] * 4, TEXTS, return_token_type_ids=types > 1)
    want = [
        theirs(**{key: torch.tensor([rows[n]]) for key, rows in pairs.items()}).logits.item()
        for n in range(4)
    ]
    got = quantkit.load(f"{folder}:F32", backend="reference").rerank("the town", TEXTS)
    np.testing.assert_allclose(got, want, atol=2e-3)


@pytest.mark.parametrize(("name", "own"), [("Qwen3-Reranker-tiny", ""), ("tuned", "{document}, {query}?")])
def test_qwens_reranker_compares_yes_with_no(name, own, tmp_path):
    folder, tokenizer = tmp_path / name, byte_level_tokenizer()
    tokenizer["model"]["vocab"] |= {"yes": 400, "no": 401}
    theirs = saved(folder, "Qwen3ForCausalLM", write_bytes, max_position_embeddings=512, **_DECODER)
    write_json(folder / "tokenizer.json", tokenizer)
    if own:
        write_json(folder / "tokenizer_config.json", {"chat_template": [{"name": "rerank", "template": own}]})
    ours = quantkit.load(f"{folder}:F32", backend="reference")
    prompt = own or quantkit.open(f"{folder}:F32").metadata["tokenizer.chat_template.rerank"]
    ids = ours.tokenizer.encode(prompt.format(query="a", document="b c"), add_bos=False)
    logits = theirs(torch.tensor([ids])).logits[0, -1]
    np.testing.assert_allclose(ours.rerank("a", ["b c"]), [logits[400] - logits[401]], atol=5e-3)


def _published(repository, kind):
    try:
        return getattr(transformers, kind).from_pretrained(
            repository
        ), transformers.AutoTokenizer.from_pretrained(repository)
    except OSError as error:
        pytest.skip(f"cannot get {repository}: {type(error).__name__}")


def test_all_minilm_with_default_settings():
    theirs, tokenizer = _published(name := "sentence-transformers/all-MiniLM-L6-v2", "AutoModel")
    texts, ours = [*TEXTS, "", "你好 🙂 naïve"], quantkit.load(name)
    want = [theirs(**tokenizer(t, return_tensors="pt")).last_hidden_state[0].mean(0).tolist() for t in texts]
    assert (ours.context, cosines(ours.embed(texts), np.array(want)).min() > 0.9999) == (256, True)


def test_ms_marco_with_default_settings():
    theirs, tokenizer = _published(
        name := "cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"
    )
    query = "When did the river rise?"
    want = theirs(**tokenizer([query] * 4, TEXTS, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    np.testing.assert_allclose(quantkit.load(name).rerank(query, TEXTS), want, atol=0.01)
