"""From a request's body to its job, and to the means of answering it. All of this runs off the event loop."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .bodies import MAX_EMBEDDED_TEXTS, ChatBody, CompletionBody, EmbeddingBody, text_list
from .jobs import Job
from .problems import Problem, too_large
from .replies import JSON, ChatReply, CompletionReply, Reply
from .served import Served

MAX_ECHOED_TOKENS = 1 << 18  # over all choices of a request


@dataclass(frozen=True)
class Answer:
    job: Job
    whole: Callable[[], JSON]  # once the job is done
    streamed: Reply | None = None
    include_usage: bool = False


@dataclass(frozen=True)
class Endpoints:
    served: Served
    max_queue: int
    pooling: str
    max_text: int  # bytes of a body, without its media

    def chat(self, data: bytes) -> Answer:
        body, served = ChatBody.parse(data), self.served
        self._require_places(body.n)
        if len(data) - sum(len(medium.source) for medium in body.inline_media()) > self.max_text:
            raise too_large(self.max_text)
        options = served.options(body.options(), True)
        requests = served.engine.requests([served.chat(body.conversation())], options, body.stream)
        return _generating(ChatReply(served.name, served.engine.tokenizer, requests, body.n, body.logprobs), body)

    def complete(self, data: bytes) -> Answer:
        body, served, tokenizer = CompletionBody.parse(data), self.served, self.served.engine.tokenizer
        prompts = text_list(body.prompt, "prompt", self.max_queue)
        self._require_places(len(prompts) * body.n)
        options, logprobs = served.options(body.options(), False), body.logprobs is not None
        read = list(map(served.reader.plain, prompts))
        if body.echo and (echoed := sum(map(len, read)) * body.n) > MAX_ECHOED_TOKENS:
            raise Problem(400, f"echo would repeat {echoed} tokens, and the most is {MAX_ECHOED_TOKENS}", "echo")
        requests = served.engine.requests(read, options, body.stream, 1 if body.echo and logprobs else None)
        texts = [each if isinstance(each, str) else tokenizer.decode(each) for each in prompts] if body.echo else None
        return _generating(CompletionReply(served.name, tokenizer, requests, body.n, logprobs, echoed=texts), body)

    def embed(self, data: bytes) -> Answer:
        body, served = EmbeddingBody.parse(data), self.served
        if body.dimensions not in (None, width := served.engine.model.config.hidden_size):
            raise Problem(400, f"this model's embeddings have {width} dimensions, and cannot be cut", "dimensions")
        read = list(map(served.reader.plain, text_list(body.input, "input", MAX_EMBEDDED_TEXTS)))
        requests, tokens = served.engine.embedding_requests(read, self.pooling), sum(map(len, read))

        def encoded(vector: Any) -> str | list[float]:
            packed = body.encoding_format == "base64"
            return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode() if packed else vector.tolist()

        def whole() -> JSON:
            vectors = enumerate(request.vector(normalize=True) for request in requests)
            rows = [{"object": "embedding", "index": index, "embedding": encoded(vector)} for index, vector in vectors]
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return {"object": "list", "data": rows, "model": served.name, "usage": usage}

        return Answer(Job(requests, places=1), whole)

    def _require_places(self, sequences: int) -> None:
        if sequences > self.max_queue:  # waiting would not help
            raise Problem(400, f"the request has {sequences} sequences, but the queue holds {self.max_queue}", "n")


def _generating(reply: Reply, body: ChatBody | CompletionBody) -> Answer:
    return Answer(
        Job(reply.requests), reply.whole, reply if body.stream else None, bool(body.stream_options.include_usage)
    )
