"""Importing the authors' checkpoints."""

import pytest
import torch

from promptgating import InputError, Request, attach, load_plugins


def build_checkpoint(backbone, pre_encoder):
    torch.manual_seed(1)
    state = {"prompt_enc.new_ids": torch.arange(4)}
    for side in ("encoder", "decoder"):
        state |= getattr(backbone.model.model, side).state_dict(prefix=f"mbart_{side}.")
    branches = {}
    for slot in (0, 1):
        state[f"mbart_encoder.embed_segments.embeds.{slot}.weight"] = torch.randn(1, 32)
        for table, head, size, activation in (
            ("prompt_enc.new_embedding", "prompt_enc.new_mlp_head", 32, torch.nn.ReLU()),
            ("gating_enc.new_adding_wte", "gating_enc.new_adding", 64, torch.nn.Tanh()),
            ("gating_enc.new_gating_wte", "gating_enc.new_gating", 64, torch.nn.Tanh()),
        ):
            state[f"{table}.{slot}.weight"] = rows = torch.randn(4, 512)
            mlp = torch.nn.Sequential(
                torch.nn.Linear(512, 512), activation, torch.nn.Linear(512, size)
            )
            state |= mlp.state_dict(prefix=f"{head}.{slot}.")
            branches[head.rpartition("new_")[2]] = mlp(rows).detach()
    for index, layer in enumerate(backbone.model.get_encoder().layers):
        state |= layer.state_dict(prefix=f"mbart_encoder.fr_encoder.{pre_encoder}{index}.")
    return {k: v.half() if v.is_floating_point() else v for k, v in state.items()}, branches


@pytest.mark.parametrize(
    ("model_type", "pre_encoder", "segment"), [("bart", "1.", 1), ("mbart", "", 0)]
)
def test_importing_a_checkpoint(request, tmp_path, model_type, pre_encoder, segment, run_command):
    backbone = request.getfixturevalue(model_type)
    state, branches = build_checkpoint(backbone, pre_encoder)
    torch.save({"model": state, "step": 5}, tmp_path / "model-1.pt")
    output = tmp_path / "via.safetensors"
    flags = ["--output", output, "--aspect", "via", "--model", backbone.directory, "--pre-encoder"]
    flags += ["--language", "fr_XX"] if model_type == "mbart" else []
    with pytest.raises(InputError, match="no complete plugin in slot 2"):
        run_command("import-checkpoint", tmp_path / "model-1.pt", "--slot", 2, *flags)
    run_command("import-checkpoint", tmp_path / "model-1.pt", "--slot", 1, *flags)
    *bases, plugin = load_plugins(output)
    assert [base.aspect for base in bases] == ["source"] * (model_type == "mbart")
    expected = {
        "prompt": branches["mlp_head"],
        "offsets": torch.stack(branches["adding"].chunk(2, 1), 1),
        "gates": torch.stack(branches["gating"].sigmoid().chunk(2, 1), 1),
        "segment": state[f"mbart_encoder.embed_segments.embeds.{segment}.weight"][0].float(),
    }
    for key, weight in expected.items():
        torch.testing.assert_close(
            torch.tensor(plugin.weights[key]).float(), weight, atol=5e-3, rtol=0
        )
    assert plugin.get_sizes()["pre_encoder_layers"] == 2
    with attach(backbone.model, output) as attached:
        texts = {item.aspect: "le" for item in (*bases, plugin)}
        output_ids = backbone.model.generate(
            **attached.inputs(Request(constraints=texts)), max_new_tokens=2
        )
    assert backbone.tokenizer.decode(output_ids[0, :1]) == (
        "<s>" if model_type == "bart" else "en_XX"
    )


def test_a_checkpoint_runs_no_code_and_must_match_the_backbone(bart, tmp_path, run_command):
    class CodeExecutingObject:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    flags = [
        "--output",
        tmp_path / "k.safetensors",
        "--aspect",
        "keywords",
        "--model",
        bart.directory,
    ]
    torch.save({"model": CodeExecutingObject()}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="no code is run"):
        run_command("import-checkpoint", tmp_path / "a.pt", *flags)
    bart.model.get_encoder().layers[0].fc2.weight.data.neg_()
    torch.save({"model": build_checkpoint(bart, "")[0]}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="name it with --model"):
        run_command("import-checkpoint", tmp_path / "a.pt", *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]
