"""Seeded and greedy requests that use every sampling parameter, and the ways to run them."""

from tests.support.prompts import PROMPTS

SEEDED = {"temperature": 0.7, "seed": 7}
GREEDY = {"temperature": 0}
FEW = list(range(300, 304))  # With few tokens to choose from, n-gram drafts are often right.
EAGER_TO_STOP = GREEDY | {
    "allowed_token_ids": list(range(300, 400)),
    "stop_token_ids": list(range(301, 400)),
}
TOOL = {
    "type": "object",
    "properties": {"unit": {"enum": ["c", "f"]}, "days": {"type": "boolean"}},
    "required": ["unit", "days"],
}
TOOL_TAG = (
    '{"structures": [{"begin": "<f>", "schema": {"type": "null"}, "end": "</f>"}], '
    '"triggers": ["<f"]}'
)
REQUESTS = {
    "greedy": GREEDY,
    "seed": SEEDED,
    "another seed": SEEDED | {"seed": -(2**63)},
    "n": SEEDED | {"n": 3},
    "top_k": SEEDED | {"top_k": 5},
    "top_p": SEEDED | {"top_p": 0.3, "top_k": 50},
    "min_p": SEEDED | {"min_p": 0.2},
    "logit_bias": SEEDED | {"logit_bias": {300: 9, 301: 9}},
    "penalties": SEEDED
    | {"allowed_token_ids": FEW, "presence_penalty": 1, "frequency_penalty": 0.5},
    "repetition_penalty": GREEDY | {"allowed_token_ids": FEW, "repetition_penalty": 1.5},
    "allowed_token_ids": SEEDED | {"allowed_token_ids": FEW, "max_tokens": 60, "logprobs": 1},
    "logprobs": SEEDED | {"logprobs": 3},
    "logprob_token_ids": GREEDY | {"logprob_token_ids": [5, 6]},
    "prompt_logprobs": SEEDED | {"prompt_logprobs": 2},
    "stop": SEEDED | {"stop": ["ing", "e"]},
    # Four lengths, so that one ends at each place in a step of three drafts.
    **{f"min_tokens {count}": EAGER_TO_STOP | {"min_tokens": count} for count in range(8, 12)},
    "bad_words": SEEDED | {"structured_outputs": {"regex": "[abc]{60}"}, "bad_words": ["abc", "b"]},
    "choice": GREEDY | {"structured_outputs": {"choice": ["yes please", "no thanks"]}},
    "json_object": SEEDED | {"structured_outputs": {"json_object": True}},
    "a tool's arguments": SEEDED | {"structured_outputs": {"json": TOOL}},
    "a tool's tag": SEEDED | {"structured_outputs": {"structural_tag": TOOL_TAG}},
    # xgrammar cannot compile this, so vLLM validates it with another backend.
    "another backend": SEEDED | {"structured_outputs": {"grammar": "start: /[xy]{9}/ %json {}"}},
}
NOT_WITH_DRAFTS = ("min_p", "logit_bias", "logprob_token_ids")
LONG_PROMPT = PROMPTS[3]
ON_THE_LONG_PROMPT = ("seed", "another seed", "prompt_logprobs", "min_tokens")
HARMFUL = {
    "a negative token": ([5, -1], {}),
    "a token beyond the model's": ([5, 49152], {}),
    "min_tokens past the context": ([5], {"min_tokens": 10**6, "max_tokens": 10**6}),
    "a seed that the second sample overflows": ([5], {"seed": 2**64 - 1, "n": 2}),
    "an empty tag": ([5], {"structured_outputs": {"structural_tag": ""}}),
    "an empty schema": ([5], {"structured_outputs": {"json": ""}}),
    "nothing allowed": ([5], {"structured_outputs": {"regex": "a"}, "allowed_token_ids": FEW}),
}


def _params(structured_outputs=None, **keys):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    grammar = structured_outputs and StructuredOutputsParams(**structured_outputs)
    return SamplingParams(structured_outputs=grammar, **{"max_tokens": 24} | keys)


def _scores(positions):
    """Values alone: which of two tied tokens makes the top few is not defined."""
    return [sorted({entry.logprob for entry in top.values()}) for top in positions or () if top]


def _answer(output):
    choices = output.outputs
    return {
        "text": [choice.text for choice in choices],
        "tokens": [list(choice.token_ids) for choice in choices],
        "ends": [choice.finish_reason for choice in choices],
        "logprobs": _scores(choices[0].logprobs),
        "prompt_logprobs": _scores(output.prompt_logprobs),
    }


def _generate(llm, requests):
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    return llm.generate(prompts, [_params(**keys) for _, keys in requests], use_tqdm=False)


def _requests(llm):
    speculating = llm.llm_engine.vllm_config.speculative_config
    return {
        name: (LONG_PROMPT if name.startswith(ON_THE_LONG_PROMPT) else PROMPTS[i % 6], keys)
        for i, (name, keys) in enumerate(REQUESTS.items())
        if not (speculating and name in NOT_WITH_DRAFTS)
    }


def alone(llm):
    """Each request in an otherwise idle engine with an empty cache, after the harmful ones."""
    from vllm.exceptions import VLLMValidationError

    harmful, answers = {}, {}
    for name, request in HARMFUL.items():
        try:
            (harmful[name],) = _answer(*_generate(llm, [request]))["ends"]
        except (ValueError, VLLMValidationError) as error:
            harmful[name] = f"refused: {error}"
    for name, request in _requests(llm).items():
        llm.reset_prefix_cache()
        answers[name] = _answer(*_generate(llm, [request]))
    return {"answers": answers, "harmful": harmful}


def together(llm):
    """All at once among unseeded requests, and then again in the opposite order."""
    named, rounds, cached = list(_requests(llm).items()), [], 0
    for order in (named, named[::-1]):
        requests = []
        for i, (_, request) in enumerate(order):
            requests += [request, (PROMPTS[0], {"max_tokens": 1 + 5 * i % 17})]
        outputs = _generate(llm, requests)[::2]
        rounds.append({name: _answer(out) for (name, _), out in zip(order, outputs, strict=True)})
        cached += sum(output.num_cached_tokens for output in outputs)
    return {"rounds": rounds, "cached": cached}
