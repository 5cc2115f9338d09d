"""`as_transformers` against transformers' own model, and the tools of its ecosystem on a quantized file."""

import copy
import math

import pytest
import torch
import transformers
from adapters import chat, logits_of, run_cli
from checkpoints import W, random_ids, reference, relative_error

import gemma3n
from gemma3n.model.weights import Matrix

IDS = torch.tensor([random_ids(W + 4, 1), random_ids(W + 4, 2)])
MASK = torch.tensor([[1] * (W + 4), [0] * 5 + [1] * (W - 1)])
TEXTS = ["To be, or not to be", "Now is the winter of our discontent", "A horse!", "What news on the Rialto?"]
TRAINING = {"max_steps": 6, "learning_rate": 3e-3, "use_cpu": True, "report_to": [], "logging_steps": 1}
TRAINING |= {"per_device_train_batch_size": 4, "disable_tqdm": True}


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    return gemma3n.convert_model("demo", tmp_path_factory.mktemp("models") / "demo.gguf", type="q4_0").path


@pytest.fixture
def lm(four_bits):
    """Whatever a test does with it, its matrices must still be the same packed bytes afterwards."""
    lm = gemma3n.load(four_bits)
    packed = {
        m: (m.weight.data_ptr(), m.weight.clone()) for m in lm.model.modules() if isinstance(m, Matrix) and m.packing
    }
    yield lm
    assert len(packed) > 40 and packed.keys() <= set(lm.model.modules())
    assert all(m.weight.data_ptr() == at and torch.equal(m.weight, values) for m, (at, values) in packed.items())


def lora(targets="all-linear"):
    import peft

    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets)


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama"])
@torch.no_grad()
def test_it_computes_and_generates_as_transformers_does(folders, name):
    view, theirs = gemma3n.load(folders[name], dtype=torch.float32).as_transformers(), reference(name)
    assert isinstance(view, transformers.PreTrainedModel) and view.state_dict().keys() <= theirs.state_dict().keys()
    inputs = {"input_ids": IDS, "attention_mask": MASK.flip(1), "labels": IDS.masked_fill(MASK.flip(1) == 0, -100)}
    ours, expected = (model(**inputs, use_cache=False, output_hidden_states=True) for model in (view, theirs))
    assert ours.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)
    assert relative_error(ours.logits[0], expected.logits[0]) < 1e-4
    assert relative_error(ours.hidden_states[1][..., 0, :, :], expected.hidden_states[1][..., 0, :, :]) < 1e-4
    assert relative_error(view(IDS, logits_to_keep=2).logits[0], expected.logits[0, -2:]) < 1e-4
    settings = {"max_new_tokens": W + 2, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    for inputs, mode in [
        ((IDS, MASK), {}),
        ((IDS, MASK), {"num_beams": 3}),
        ((IDS[:1], MASK[:1]), {"prompt_lookup_num_tokens": 3}),
    ]:
        ours = view.generate(inputs[0], attention_mask=inputs[1], **settings, **mode)
        mode.pop("prompt_lookup_num_tokens", None)
        assert torch.equal(
            ours, theirs.generate(inputs[0], attention_mask=inputs[1], use_cache=False, **settings, **mode)
        )


@torch.no_grad()
def test_it_shares_the_loaded_model_and_has_a_matching_tokenizer(lm):
    view, messages = lm.as_transformers(), [{"role": "user", "content": "What news?"}]
    assert view.tokenizer(TEXTS).input_ids == list(map(lm.tokenizer.encode, TEXTS))
    assert view.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids == lm.encode_chat(
        messages
    )
    lm.model.layers[2].input_layernorm.weight.mul_(2)
    twin = copy.deepcopy(view)
    assert torch.equal(view(IDS).logits, lm.model(IDS)) and torch.equal(twin(IDS).logits, lm.model(IDS))
    head = view.get_output_embeddings().weight
    assert torch.equal(head[5:9], lm.model.lm_head.dequantize()[5:9]) and torch.equal(
        head + 0, lm.model.lm_head.dequantize()
    )
    for call, problem in [
        (lambda: head.zero_(), "packed"),
        (lambda: view.resize_token_embeddings(2000), "cannot be resized"),
        (lambda: view(IDS, labels=IDS[:, 1:]), "^labels"),
        (lambda: view(IDS, attention_mask=MASK[:, 1:], use_cache=True), "^attention_mask"),
        (lambda: view.generate(IDS, cache_implementation="static", max_new_tokens=2), "^cache"),
    ]:
        with pytest.raises(gemma3n.InvalidArgument, match=problem):
            call()


@pytest.mark.slow
def test_pipeline(lm):
    view, messages = lm.as_transformers(), [{"role": "user", "content": "What news?"}]
    generator = transformers.pipeline("text-generation", model=view, tokenizer=view.tokenizer, device="cpu")
    reply = generator(messages, max_new_tokens=4, do_sample=False)[0]["generated_text"][-1]["content"]
    assert reply == lm.chat(messages, max_tokens=4, temperature=0).text


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "embed_tokens", "lm_head"]], ids=["linear", "tables"])
def test_an_adapter_from_peft_and_trainer_loads_with_the_same_logits(four_bits, tmp_path, capsys, targets):
    import peft

    view = gemma3n.load(four_bits, dtype=torch.float32).as_transformers()
    before, model = logits_of(view), peft.get_peft_model(view, lora(targets))
    arguments = transformers.TrainingArguments(tmp_path, gradient_checkpointing=True, **TRAINING)
    collator = transformers.DataCollatorForLanguageModeling(view.tokenizer, mlm=False)
    losses = losses_of(transformers.Trainer(model, arguments, collator, list(map(view.tokenizer, TEXTS))))
    model.eval().save_pretrained(tmp_path / "a")
    (loaded := gemma3n.load(four_bits, dtype=torch.float32)).load_lora(tmp_path / "a")
    assert losses[-1] < losses[0] and relative_error(logits_of(loaded), logits_of(model)) < 1e-4
    assert relative_error(logits_of(loaded), before) > 1e-2 and view.model.layers[0].self_attn.q_proj.base_layer.packing
    run_cli(capsys, "generate", "-m", four_bits, "--lora", tmp_path / "a", "To be", "-n", "2")


def test_modules_to_save_trains_packed_matrices(four_bits, tmp_path):
    import peft

    lm = gemma3n.load(four_bits, dtype=torch.float32)
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp", "laurel", "lm_head"])
    model = peft.get_peft_model(lm.as_transformers(), settings)
    before = logits_of(model)
    assert relative_error(before, logits_of(gemma3n.load(four_bits, dtype=torch.float32))) < 1e-4
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    model.train()(IDS, labels=IDS).loss.backward()
    for path in ("layers.0.mlp.modules_to_save.default.up_proj", "lm_head.modules_to_save.default"):
        (weight,) = (weight for name, weight in trained.items() if name.endswith(f"{path}.weight"))
        assert weight.grad.abs().sum() > 0
    model.add_adapter("second", settings)
    with pytest.raises(gemma3n.InvalidArgument, match="second adapter"):
        model.train()
    lm.close()
    with pytest.raises(gemma3n.InvalidArgument, match="closed"):
        model.get_base_model()(IDS)


@pytest.mark.slow
def test_trainer_alone_trains_the_dense_weights_and_resumes(lm, four_bits, tmp_path):
    def trainer(view):
        arguments = transformers.TrainingArguments(tmp_path, save_steps=3, **TRAINING)
        collator = transformers.DataCollatorForLanguageModeling(view.tokenizer, mlm=False)
        return transformers.Trainer(view, arguments, collator, list(map(view.tokenizer, TEXTS)))

    lm.model.layers[0].laurel.half()
    losses = losses_of(trainer(lm.as_transformers()))
    assert losses == sorted(losses, reverse=True) and lm.score("To be", ", or not") > gemma3n.load(four_bits).score(
        "To be", ", or not"
    )
    trainer((again := gemma3n.load(four_bits)).as_transformers()).train(str(tmp_path / "checkpoint-3"))
    assert relative_error(again.model.norm.weight, lm.model.norm.weight) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"bf16": False, "packing": True, "max_length": 48}], ids=["default", "packed"])
def test_trl_sft(lm, tmp_path, options):
    import datasets
    import trl

    view, chats = lm.as_transformers(), [chat("What news?", text) for text in TEXTS]
    ids = [view.tokenizer.apply_chat_template(each).input_ids for each in chats]
    expected = -sum(lm.score(each[:1], each[1:]) for each in ids) / sum(len(each) - 1 for each in ids)
    data, arguments = datasets.Dataset.from_dict({"messages": chats}), trl.SFTConfig(tmp_path, **TRAINING, **options)
    trainer = trl.SFTTrainer(view, arguments, train_dataset=data, processing_class=view.tokenizer, peft_config=lora())
    losses = losses_of(trainer)
    assert losses[0] == pytest.approx(expected, rel=0.02) and losses[-1] < 0.95 * losses[0]


@pytest.mark.slow
def test_trl_dpo(lm, four_bits, tmp_path):
    import datasets
    import trl

    def preference(lm):
        return sum(lm.score(text, " yes") - lm.score(text, " no") for text in TEXTS)

    view, before = lm.as_transformers(), preference(lm)
    data = datasets.Dataset.from_list([{"prompt": text, "chosen": " yes", "rejected": " no"} for text in TEXTS])
    arguments = trl.DPOConfig(tmp_path, **TRAINING)
    trainer = trl.DPOTrainer(
        view, args=arguments, train_dataset=data, processing_class=view.tokenizer, peft_config=lora()
    )
    losses = losses_of(trainer)
    trainer.save_model(tmp_path / "a")
    (loaded := gemma3n.load(four_bits)).load_lora(tmp_path / "a")
    assert losses[0] == pytest.approx(math.log(2), abs=0.02) and preference(loaded) > before + 1


@pytest.mark.slow
def test_trl_grpo(lm, four_bits, tmp_path):
    import datasets
    import trl

    def capitals(completions, **_):
        return [sum(map(str.isupper, text)) / max(len(text), 1) for text in completions]

    def mean_reward(lm):
        return sum(capitals([each.text for each in lm.generate("What", n=64, max_tokens=6, seed=0)])) / 64

    view, before = lm.as_transformers(), mean_reward(lm)
    settings = TRAINING | {"max_steps": 15, "per_device_train_batch_size": 16, "bf16": False}
    trainer = trl.GRPOTrainer(
        view,
        capitals,
        trl.GRPOConfig(tmp_path, num_generations=16, max_completion_length=6, **settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": "What"}] * 16),
        processing_class=view.tokenizer,
        peft_config=lora(),
    )
    trainer.train()
    trainer.save_model(tmp_path / "a")
    (loaded := gemma3n.load(four_bits)).load_lora(tmp_path / "a")
    assert before < 0.5 and mean_reward(loaded) > (before + 1) / 2  # halfway to the most that there is


@pytest.mark.slow
def test_lm_evaluation_harness(lm):
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    view, choices = lm.as_transformers(), ["my lord", "purple"]
    data = datasets.DatasetDict(test=datasets.Dataset.from_list([{"text": text, "answer": 0} for text in TEXTS]))
    common = {"custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": "text"}
    tasks = [
        common
        | {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": choices, "doc_to_target": "answer"},
        common | {"task": "write", "doc_to_target": "text", "generation_kwargs": {"max_gen_toks": 3, "until": ["zz"]}},
    ]
    model = HFLM(view, tokenizer=view.tokenizer, batch_size=4)
    samples = lm_eval.simple_evaluate(model, tasks=tasks, bootstrap_iters=0, log_samples=True)["samples"]
    for text, chosen, written in zip(TEXTS, samples["choose"], samples["write"], strict=True):
        scores = [score for score, _ in chosen["filtered_resps"]]
        assert scores == pytest.approx(lm.score(text, [f" {choice}" for choice in choices]), abs=0.2)
        assert written["filtered_resps"] == [lm.generate(text, max_tokens=3, temperature=0).text]


@pytest.mark.parametrize("is_training", [False, True])
def test_the_view_returns_a_cache_unless_told_not_to(four_bits, is_training):
    view = gemma3n.load(four_bits, dtype=torch.float32).as_transformers().train(is_training)
    cache = view(IDS[:, :-1]).cache
    assert relative_error(view(IDS[:, -1:], cache=cache).logits[:, -1], view(IDS).logits[:, -1]) < 1e-4
    assert view(IDS, use_cache=False).cache is None
