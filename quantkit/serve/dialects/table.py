"""All the dialects."""

from quantkit.serve.dialects import anthropic, embeddings, llama, ollama, openai, responses
from quantkit.serve.dialects.dialect import Dialect

DIALECTS: tuple[Dialect, ...] = tuple(
    module.DIALECT for module in (openai, responses, embeddings, anthropic, ollama, llama)
)


def dialect_of(path: str) -> Dialect:
    for dialect in DIALECTS:
        if (
            path in dialect.posts
            or path in dialect.gets
            or (dialect.prefix and path.startswith(dialect.prefix))
        ):
            return dialect
    return openai.DIALECT
