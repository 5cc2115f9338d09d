"""The routes that embed and rank."""

import base64
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from ..engine.retrieval import embedding_prompts, ranking_prompts
from ..text.parts import media_in
from .endpoints import Answer
from .jobs import Job
from .problems import Problem, too_large
from .protocol.bodies import Body, require_inline, text_list
from .protocol.replies import JSON
from .served import Served

MAX_TEXTS = 2048
_FOREIGN_IDS = (
    "LangChain's OpenAIEmbeddings sends another tokenizer's ids unless you set check_embedding_ctx_length=False"
)


class EmbeddingBody(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    task: str | None = None
    truncate: bool = False


class RerankBody(Body):
    """As llama.cpp, Jina and Cohere have it."""

    query: str
    documents: Annotated[list[str | dict[str, Any]], Field(min_length=1, max_length=MAX_TEXTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False


@dataclass(frozen=True)
class Retrieval:
    embedder: Served
    reranker: Served
    pooling: str | None
    max_text: int  # bytes of a body, without its media

    def embed(self, data: bytes) -> Answer:
        body, served, engine = EmbeddingBody.parse(data), self.embedder, self.embedder.engine
        width, inputs = engine.model.config.vector_size, self._inputs(body.input, len(data))
        prompts = embedding_prompts(engine, served.reader, served.recipe, inputs, body.task, body.truncate)
        if body.dimensions is not None and not 0 < body.dimensions <= width:
            raise Problem(
                400, f"dimensions must be from 1 to this model's {width}, not {body.dimensions}", "dimensions"
            )
        requests = engine.embedding_requests(prompts, self.pooling or served.recipe.pooling)

        def encoded(vector: Tensor) -> str | list[float]:
            packed = body.encoding_format == "base64"
            return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode() if packed else vector.tolist()

        def whole() -> JSON:
            vectors = enumerate(request.vector(True, body.dimensions) for request in requests)
            rows = [{"object": "embedding", "index": index, "embedding": encoded(vector)} for index, vector in vectors]
            return _listing(served, sum(map(len, prompts))) | {"data": rows}

        return Answer(Job(requests, places=1, engine=engine), whole)

    def rerank(self, data: bytes) -> Answer:
        body, served = RerankBody.parse(data), self.reranker
        texts = [each if isinstance(each, str) else each.get("text") for each in body.documents]
        prompts = ranking_prompts(served.engine, served.reader, body.query, texts, body.truncate)
        requests = served.engine.embedding_requests(prompts, "cls")

        def whole() -> JSON:
            scores, rows = [request.vector(False).item() for request in requests], []
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]:
                document = {"document": {"text": texts[index]}} if body.return_documents else {}
                rows.append({"index": index, "relevance_score": scores[index], **document})
            return _listing(served, sum(map(len, prompts))) | {"results": rows}

        return Answer(Job(requests, places=1, engine=served.engine), whole)

    def _inputs(self, given: Any, size: int) -> list[Any]:
        """OpenAI's forms, in which a part or a list of parts can stand for a text."""
        entries = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        entries = [[each] if isinstance(each, dict) else each for each in entries]
        are_parts = [isinstance(each, list) and bool(each) and isinstance(each[0], dict) for each in entries]
        texts = text_list(
            ["" if is_parts else each for each, is_parts in zip(entries, are_parts, strict=True)], "input", MAX_TEXTS
        )
        media = [medium for index, each in enumerate(entries) for medium in media_in(each, f"input {index}")]
        if size - sum(len(medium.source) for medium in require_inline(media, "input")) > self.max_text:
            raise too_large(self.max_text)
        if (
            token := max((max(ids) for ids in texts if isinstance(ids, list)), default=0)
        ) >= self.embedder.reader.vocab_size:
            raise Problem(400, f"token id {token} is outside the vocabulary. {_FOREIGN_IDS}", "input")
        return entries


def _listing(served: Served, tokens: int) -> JSON:
    return {"object": "list", "model": served.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
