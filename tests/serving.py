"""Clients of a server that a test has started."""

import httpx
import openai


def client(address, key="none"):
    return openai.OpenAI(
        base_url=f"http://{address}/v1", api_key=key, max_retries=0, http_client=httpx.Client(trust_env=False)
    )


def post(address, route="completions", **options):
    return httpx.post(f"http://{address}/v1/{route}", trust_env=False, timeout=120, **options)


def packed(array):
    """An array as openpi's client sends it."""
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}
