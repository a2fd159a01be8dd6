"""Someone else's endpoint plugin, whose route generates."""

import uuid
from pathlib import Path

from vllm import SamplingParams


class Plugin:
    name, required_tasks = "one_word", None

    def attach_router(self, app):
        @app.post("/one_word")
        async def one_word():
            prompt = {"type": "token", "prompt_token_ids": [5, 6, 7]}
            params = SamplingParams(max_tokens=1)
            results = self._client.generate(prompt, params, uuid.uuid4().hex)
            return [result.outputs[0].token_ids async for result in results][-1]

    async def init_state(self, engine_client, state, args):
        self._client = engine_client


def install(folder):
    """The variables that make a server load it."""
    (info := folder / "one_word-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: one_word\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vllm.endpoint_plugins]\none_word = {__name__}:Plugin")
    return {"VLLM_PLUGINS": "one_word", "PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}"}
