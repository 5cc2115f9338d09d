"""Tool calls written token by token under their grammar, without a model."""

import json
import random

import numpy as np

from gemma3n.engine.options import Options
from gemma3n.engine.schema import SchemaCompiler
from gemma3n.text.tools.reply import CallingStream

Q = '<|"|>'


def tool(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "description": "D", "parameters": parameters, **more}}


def bare(value):
    """As Gemma 4 writes it, with the keys in their given order."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{bare(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(bare, value)) + "]"
    return f"{Q}{value}{Q}" if isinstance(value, str) else json.dumps(value)


class Caller:
    """Stands in for the engine of a model."""

    def __init__(self, lm):
        self.lm, self.tokenizer = lm, lm.tokenizer
        self.compiler = SchemaCompiler(lm.tokenizer, len(lm.tokenizer))
        self.syntax = self.tool_config([tool({})]).syntax
        assert bool(self.syntax.quote) == ("<|tool_call>" in lm.runtime.reader.template.source)
        self.pieces = [lm.tokenizer.token_bytes(token, special=True) for token in range(len(lm.tokenizer))]
        self.longest_first = sorted(range(len(self.pieces)), key=lambda token: -len(self.pieces[token]))

    def tool_config(self, tools):
        options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        return self.lm.runtime.reader.chat_settings(options).tool_config

    def spelled(self, arguments):
        return bare(arguments) if self.syntax.quote else json.dumps(arguments, ensure_ascii=False)

    def written(self, schema, arguments):
        """What arrives when the model writes these arguments, a value or its text. None if the grammar forbids them."""
        text = arguments if isinstance(arguments, str) else self.spelled(arguments)
        rest = f"{self.syntax.opening}f{self.syntax.middle}{text}{self.syntax.closing}".encode()

        def choose(allowed):
            nonlocal rest
            ahead = rest.partition(Q.encode())[0] or rest  # a model writes the marker as its one token
            fitting = (token for token in self.longest_first if allowed[token] and ahead.startswith(self.pieces[token]))
            token = next(fitting, None)
            if token is not None:
                rest = rest[len(self.pieces[token]) :]
            return token

        return self._call(schema, choose)

    def sampled(self, schema, seed):
        """The arguments of a model that writes at random, with a liking for what ends a value. None if it rambles."""
        generator, steps = random.Random(seed), iter(range(600))
        weights = np.array([40.0 if piece in (Q.encode(), *map(str.encode, '",:]}')) else 1.0 for piece in self.pieces])

        def choose(allowed):
            assert allowed.any()
            if next(steps, None) is None:
                return None
            return generator.choices(range(len(allowed)), weights * allowed)[0]

        return self._call(schema, choose)

    def _call(self, schema, choose):
        tool_config = self.tool_config([tool(schema)])
        constraint, tokens = self.compiler.compile(Options(tool_config=tool_config)), []
        stream = CallingStream(self.tokenizer, (), tool_config, is_json=False)
        while not constraint.is_complete(tokens):
            token = choose(constraint.allowed(tokens))
            if token is None:
                return None
            tokens.append(token)
            stream.push(token)
        (call,) = stream.calls
        return json.loads(call["function"]["arguments"])
