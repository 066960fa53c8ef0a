"""A real uvicorn server on the loopback address, for the tests of `neurologic serve`."""

import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Thread

import openai

from neurologic_ltl import NeuroLogic
from neurologic_ltl.integrations.server.app import HttpServer
from neurologic_ltl.integrations.server.config import ServerConfig
from neurologic_ltl.integrations.server.service import Service
from tiny_models import build_tiny_model, build_tiny_tokenizer

MODEL = "tiny/model"
MESSAGES = [{"role": "user", "content": "The cat"}]
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
TIMEOUT = 120


def build_model():
    tokenizer = build_tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    return build_tiny_model("gpt2", len(tokenizer)), tokenizer


@dataclass
class RunningServer:
    client: openai.OpenAI
    service: Service
    port: int
    http_server: HttpServer

    def create_chat(self, constraint=None, **fields):
        fields = {"model": MODEL, "messages": MESSAGES, "max_tokens": 12} | fields
        extra_body = {"constraint": constraint} | fields.pop("extra_body", {})
        return self.client.chat.completions.create(**fields, extra_body=extra_body)

    def create_completion(self, constraint=None, **fields):
        fields = {"model": MODEL, "prompt": "The cat", "max_tokens": 12} | fields
        return self.client.completions.create(**fields, extra_body={"constraint": constraint})


@contextmanager
def start_server(model, tokenizer, api_key=None, **settings):
    service = Service(NeuroLogic.from_model(model, tokenizer), ServerConfig(**settings))
    server = HttpServer(service, MODEL, api_key)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1",
                api_key=api_key or "unused",
                max_retries=0,
                timeout=TIMEOUT,
                http_client=openai.DefaultHttpxClient(trust_env=False),
                _strict_response_validation=True,
            ) as client:
                yield RunningServer(client, service, port, server)
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
