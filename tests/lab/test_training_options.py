"""What `finetune` does besides LoRA in one process: callbacks, whole weights and `torchrun`."""

import json
import subprocess
import sys

import pytest
import torch
from adapters import chat, in_peft, logits_of, randomise, run_cli
from checkpoints import reference, relative_error
from safetensors.torch import load_file

import gemma3n
from gemma3n.kernels.ops import products
from gemma3n.lab.tuning import loss
from gemma3n.lab.tuning.finetune import Finetuning

CHATS = [chat(f"Who is {name}?", f"A friend{'!' * len(name)}") for name in ("he", "Romeo", "the king", "she", "Kate")]
QUICK = {"steps": 3, "batch_size": 2, "learning_rate": 1e-2, "progress": False}


def test_a_callback_hears_of_each_step_and_can_end_the_run(demo, tmp_path):
    def callback(step):
        steps.append(step)
        return torch.tensor(step.step) == 3 if step.step > 1 else 1  # a count is no request to stop

    steps, options = [], QUICK | {"steps": 9, "eval_every": 2}
    result = demo.finetune(CHATS, tmp_path / "a", eval_data=CHATS[:1], callback=callback, **options)
    assert [(each.step, each.steps, each.loss) for each in steps] == [(i + 1, 9, result.losses[i]) for i in range(3)]
    assert [each.eval_loss for each in steps] == [None, result.eval_losses[2], None] and 3 in result.eval_losses
    assert steps[0].learning_rate == 1e-2 > steps[2].learning_rate and steps[0].gradient_norm > 0
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize(("name", "train"), [("gemma3n", ["*norm", "altup", "laurel"]), ("gemma3", "*norm")])
def test_whole_weights_are_trained_saved_and_run_as_in_peft(folders, tmp_path, name, train):
    lm = gemma3n.load(folders[name], dtype=torch.float32)
    before = logits_of(lm)
    adapter = lm.finetune(["To be, or not to be"], tmp_path / "a", train=train, **QUICK).adapter
    trained = logits_of(lm)
    lm.set_lora(None)
    assert torch.equal(logits_of(lm), before) and len(adapter.weights) > 10
    assert not any(torch.equal(weight, lm.model.get_parameter(name)) for name, weight in adapter.weights.items())
    lm.load_lora(tmp_path / "a")
    merged = gemma3n.convert_model(folders[name], tmp_path / "merged", merge_lora=tmp_path / "a").path
    others = (
        lm,
        gemma3n.load(merged),
        gemma3n.load(lm.save(tmp_path / "saved").path),
        in_peft(reference(name), tmp_path / "a"),
    )
    assert all(relative_error(logits_of(other), trained) < 1e-4 for other in others)


def test_packed_modules_train_in_place_of_lora_and_come_back_packed(demo, tmp_path, capsys):
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in CHATS))
    flags = "--rank", "0", "--train", "layers.5.mlp,norm", "--steps", "4", "--learning-rate", "3e-3"
    run_cli(capsys, "finetune", "-m", "demo", data, "-o", tmp_path / "a", *flags)
    before, answer = logits_of(demo), demo.score(CHATS[0][:1], CHATS[0][1]["content"])
    adapter = demo.load_lora(tmp_path / "a")
    assert not adapter.factors and len(adapter.weights) == 4 and demo.model.layers[5].mlp.up_proj.packing is None
    assert demo.score(CHATS[0][:1], CHATS[0][1]["content"]) > answer + 1
    with pytest.raises(gemma3n.InvalidArgument, match="two of the adapters replace"):
        demo.set_lora([adapter, demo.load_lora(tmp_path / "a")])
    demo.set_lora(adapter, 0)
    assert torch.equal(logits_of(demo), before) and demo.model.layers[5].mlp.up_proj.packing


def test_a_run_with_whole_weights_resumes_to_the_same_bits(demo, tmp_path):
    def interrupt(step):
        raise KeyboardInterrupt

    options = QUICK | {"train": "laurel"}
    unbroken = demo.finetune(CHATS, **options).adapter
    with pytest.raises(KeyboardInterrupt):
        demo.finetune(CHATS, tmp_path / "a", callback=interrupt, **options)
    resumed = demo.finetune(CHATS, tmp_path / "a", callback=(steps := []).append, **options).adapter
    assert len(steps) == 2 and all(map(torch.equal, resumed.parameters(), unbroken.parameters()))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"train": "lauril"}, "matches no module.*laurel"),
        ({"train": "embed_tokens"}, "matches no module"),
        ({"train": "mlp"}, "both the targets and"),
        ({"train": "norm", "output": "a.gguf"}, "no place for whole weights"),
        ({"rank": 0}, "rank must"),
        ({"callback": 3}, "callback must"),
    ],
)
def test_bad_options_are_refused_before_training(demo, options, problem):
    with pytest.raises(gemma3n.InvalidArgument, match=problem):
        demo.finetune(CHATS, **options)
    assert not demo.lora


def test_gradients_through_rounded_products_point_as_float32s_do(demo):
    def gradient(lm):
        adapter, lm.model.gradient_checkpointing = randomise(lm.new_lora()), True
        value = loss.mean_loss(lm.model.train(), Finetuning(lm.runtime).examples(CHATS, 64, None), backward=True)
        return value, torch.cat([factor.grad.flatten() for factor in adapter.parameters()])

    (fast_loss, fast), (exact_loss, exact) = gradient(demo), gradient(gemma3n.load("demo", dtype=torch.float32))
    print(f"relative error of the gradient: {(error := (fast - exact).norm() / exact.norm()):.4f}")
    assert 0 < error < 0.05 and fast_loss == pytest.approx(exact_loss, rel=2e-3)


def test_products_kept_from_a_layers_first_run_change_no_gradient(demo, monkeypatch):
    def gradients(budget):
        monkeypatch.setattr("gemma3n.model.backbone._KEPT_PRODUCT_BYTES", budget)
        value = model.loss(torch.arange(5, 25)[None])
        calls.clear()
        first = torch.autograd.grad(value, adapter.parameters(), retain_graph=True)
        return len(calls), first + torch.autograd.grad(value, adapter.parameters())

    adapter, model, calls, product = randomise(demo.new_lora()), demo.model.train(), [], products.linear
    model.gradient_checkpointing = True
    monkeypatch.setattr(products, "linear", lambda *args: calls.append(args) or product(*args))
    model.layers[1].per_layer_projection.register_forward_hook(lambda module, args, out: out.mul_(2).add_(1))
    counts, (plain, some, every) = zip(*map(gradients, (0, 400_000, 1 << 30)), strict=True)
    assert all(map(torch.equal, plain, some)) and all(map(torch.equal, plain, every))
    assert counts[0] > counts[1] > counts[2] == 2  # the head's, and the one that the hook changed


@pytest.mark.slow
def test_under_torchrun_the_processes_share_each_batch_and_learn_what_one_would(tmp_path):
    options = QUICK | {"train": "norm"}  # the last batch has one example, so a process gets none
    (script := tmp_path / "train.py").write_text(f"""
import json, os, pathlib, gemma3n
lm, rows = gemma3n.load("demo", dtype="float32"), []
lm.model.embed_tokens.register_forward_hook(lambda module, args, out: rows.append(len(out)))
result = lm.finetune({CHATS}, "a", eval_data={CHATS[:3]}, **{options})
lm.load_lora("a")
pathlib.Path(os.environ["RANK"]).write_text(json.dumps([sum(rows), result.losses, result.eval_losses[3]]))
lm.finetune([os.environ["RANK"]], distributed=False)
try:
    lm.finetune([os.environ["RANK"]])
except gemma3n.InvalidArgument as error:
    print(error)
""")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = subprocess.run([*command, "--nproc-per-node=2", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.count("the processes of this run differ in: data") == 2
    alone = gemma3n.load("demo", dtype="float32").finetune(CHATS, tmp_path / "b", eval_data=CHATS[:3], **options)
    for rank, share in (("0", 3 + 2 * 2), ("1", 2 + 2 * 1)):
        rows, losses, held_out = json.loads((tmp_path / rank).read_text())
        assert rows == share and [*losses, held_out] == pytest.approx([*alone.losses, alone.eval_losses[3]], rel=1e-3)
    together, single = (load_file(tmp_path / name / "adapter_model.safetensors") for name in "ab")
    assert max((together[name] - single[name]).norm() / single[name].norm() for name in single) < 0.02
