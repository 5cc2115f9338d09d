"""The routes that generate and tokenize: from a request's body to an `Answer`. This runs off the event loop."""

from collections.abc import Callable
from dataclasses import dataclass

from ..engine.requests import GenerationRequest
from .jobs import Job
from .problems import Problem, too_large
from .protocol.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody, text_list
from .protocol.replies import JSON, ChatReply, CompletionReply, Events, Reply
from .protocol.responses import ResponseReply, ResponsesBody
from .served import Served

MAX_ECHOED_TOKENS = 1 << 18  # over all choices of a request


@dataclass(frozen=True)
class Answer:
    job: Job | None  # None if the model need not run
    whole: Callable[[], JSON]  # gives the response's body, once the job is done
    streamed: Events | None = None  # if the client asked for a stream


@dataclass(frozen=True)
class Endpoints:
    served: Served
    max_queue: int
    max_text: int  # bytes of a body, without its media

    def chat(self, data: bytes) -> Answer:
        body = ChatBody.parse(data)
        requests = self._chat_requests(body, len(data))
        reply = ChatReply(self.served.name, self.served.engine.tokenizer, requests, body.n, body.logprobs)
        return _generating(reply, body)

    def respond(self, data: bytes) -> Answer:
        body = ResponsesBody.parse(data)
        (request,) = self._chat_requests(body.as_chat(), len(data))
        reply = ResponseReply(self.served.name, request, body)
        return Answer(Job([request]), reply.whole, reply if body.stream else None)

    def tokenize(self, data: bytes) -> Answer:
        body = TokenizeBody.parse(data)
        tokenizer = self.served.engine.tokenizer
        ids = tokenizer.encode(body.text(), bos=body.adds_bos(), special=body.parse_special)

        def with_piece(token: int) -> JSON:
            piece = tokenizer.token_bytes(token, special=True)
            try:
                return {"id": token, "piece": piece.decode()}
            except UnicodeDecodeError:  # a part of a character
                return {"id": token, "piece": list(piece)}

        tokens = list(map(with_piece, ids)) if body.with_pieces else ids
        reply = {"tokens": tokens, "count": len(ids), "max_model_len": self.served.engine.limit}
        return Answer(None, lambda: reply)

    def detokenize(self, data: bytes) -> Answer:
        text = self.served.engine.tokenizer.decode(DetokenizeBody.parse(data).tokens, special=True)
        return Answer(None, lambda: {"content": text, "prompt": text})

    def complete(self, data: bytes) -> Answer:
        body = CompletionBody.parse(data)
        served = self.served
        tokenizer = served.engine.tokenizer
        given = text_list(body.prompt, "prompt", self.max_queue)
        self._require_places(len(given) * body.n)
        options = served.runtime.options(body.options(served.token_limit))
        prompts = [served.runtime.reader.plain(each) for each in given]
        echoed = None
        if body.echo:
            tokens = sum(map(len, prompts)) * body.n
            if tokens > MAX_ECHOED_TOKENS:
                raise Problem(400, f"echo would repeat {tokens} tokens, and the most is {MAX_ECHOED_TOKENS}", "echo")
            echoed = [each if isinstance(each, str) else tokenizer.decode(each) for each in given]
        logprobs = body.logprobs is not None
        first_scored = 1 if body.echo and logprobs else None  # of the prompt's tokens
        requests = served.engine.requests(prompts, options, body.stream, first_scored)
        return _generating(CompletionReply(served.name, tokenizer, requests, body.n, logprobs, echoed=echoed), body)

    def _chat_requests(self, body: ChatBody, size: int) -> list[GenerationRequest]:
        self._require_places(body.n)
        if size - sum(len(medium.source) for medium in body.inline_media()) > self.max_text:
            raise too_large(self.max_text)
        return self.served.chat_requests(body.messages, body.options(self.served.token_limit), body.stream)

    def _require_places(self, sequences: int) -> None:
        if sequences > self.max_queue:  # waiting would not help
            raise Problem(400, f"the request has {sequences} sequences, but the queue holds {self.max_queue}", "n")


def _generating(reply: Reply, body: ChatBody | CompletionBody) -> Answer:
    reply.ends_with_usage = bool(body.stream_options.include_usage)
    return Answer(Job(reply.requests), reply.whole, reply if body.stream else None)
