"""The checks that precede importing the `serve` extra."""

import socket

import pytest

from neurologic_ltl.integrations.server.config import API_KEY_VARIABLE
from steertext_shared import errors


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "example.com"])
def test_another_address_needs_an_api_key(run_command, monkeypatch, host):
    monkeypatch.setenv(API_KEY_VARIABLE, " ")
    monkeypatch.delattr(socket, "create_server")  # so that a failure cannot open a socket
    assert API_KEY_VARIABLE in run_command(f"serve --host '{host}'", 2).err


def test_names_the_missing_extra(run_command, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    assert "neurologic_ltl[serve]" in run_command("serve", 2).err
