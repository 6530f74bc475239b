"""`opfuse.torch.patch` on tiny random Hugging Face models, against the same models unpatched."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

import opfuse
from opfuse.torch import patch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")
CLASSES = 53
IDS = torch.randint(CLASSES, (2, 9), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(IDS % 5 == 0, -100)
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
LLAMA = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "gpt2": {},
    "llama": LLAMA,
    "qwen2": {**LLAMA, "tie_word_embeddings": True},
    "qwen3": LLAMA,
    "gemma2": {**LLAMA, "final_logit_softcapping": 1.7},
    "cohere": {**LLAMA, "logit_scale": 0.3},
    "granite": {**LLAMA, "logits_scaling": 3.0},
    "phi": LLAMA,  # its head has a bias
    "mixtral": {**LLAMA, "num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


@pytest.fixture(autouse=True)
def one_thread():
    """Threads that wait for one another would take most of the time at these sizes."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def tiny(family="llama"):
    torch.manual_seed(0)
    tokens = {"vocab_size": CLASSES, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **tokens, **SIZES, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config)


def assert_same_step(model, plain, tolerance=1e-5, **arguments):
    results = []
    for each in model, plain:
        loss = each(IDS, **{"labels": LABELS, **arguments})[0]
        loss.backward()
        results.append([loss, *(parameter.grad for parameter in each.parameters())])
        each.zero_grad()
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_twenty_steps_give_the_same_losses(family):
    histories = []
    for prepare in patch, lambda model: model:
        model, losses = prepare(tiny(family)), []  # patching must leave dropout and its seed alone
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(20):
            output = model(IDS, labels=LABELS)
            assert (output.logits is None) == (prepare is patch)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(output.loss.item())
        histories.append(losses)
    assert histories[0] == pytest.approx(histories[1], rel=1e-4)
    assert histories[0][-1] < histories[0][0]


def test_the_arguments_of_a_forward_call():
    model, plain = patch(tiny("gemma2")), tiny("gemma2")
    assert_same_step(model, plain, num_items_in_batch=torch.tensor(40))
    assert_same_step(model, plain, shift_labels=LABELS.flip(1))
    assert_same_step(model, plain, labels=IDS, ignore_index=int(IDS[0, 3]))
    assert_same_step(model, plain, labels=LABELS[:, -4:], logits_to_keep=4)
    assert_same_step(model, plain, return_dict=False)
    got, want = (each(IDS, labels=LABELS, return_dict=False) for each in (model, plain))
    assert (len(got), got[1]) == (len(want), None)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    by_position = inspect.signature(plain.forward).bind(IDS, labels=LABELS)
    by_position.apply_defaults()
    assert model.forward(*by_position.args).logits is None
    with pytest.raises(opfuse.OpfuseError, match="out of range"):
        model(IDS, labels=IDS + CLASSES)


def test_checkpointing_and_sixteen_bits():
    model, plain = patch(tiny("gemma2")), tiny("gemma2")
    model.gradient_checkpointing_enable()
    assert_same_step(model, plain)
    with torch.autocast("cpu"):
        assert_same_step(model, plain, 5e-2)
    assert_same_step(model.bfloat16(), plain.bfloat16(), 5e-2)


def test_without_labels_nothing_changes():
    model, plain = patch(tiny()), tiny()
    assert torch.equal(model(IDS).logits, plain(IDS).logits)
    assert torch.equal(*(each.generate(IDS, max_new_tokens=3, do_sample=False) for each in (model, plain)))


def test_patching_twice_copying_saving_and_resizing(tmp_path):
    model, plain = patch(tiny("qwen2")), tiny("qwen2")
    forward = model.forward
    assert patch(model).forward is forward
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path)
    model.lm_head.weight.data.zero_()
    for each in copies:
        assert each(IDS, labels=LABELS).logits is None
        assert_same_step(each, plain)
    assert torch.equal(type(plain).from_pretrained(tmp_path)(IDS).logits, plain(IDS).logits)
    copies[0].resize_token_embeddings(60, mean_resizing=False)
    logits = copies[0](IDS).logits
    want = F.cross_entropy(logits[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten())
    torch.testing.assert_close(copies[0](IDS, labels=LABELS).loss, want)
    del model.forward
    assert model(IDS, labels=LABELS).logits is not None


class Adapter(torch.nn.Module):
    """Wraps a model as PEFT does."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.config = inner, inner.config
        self.can_generate, self.get_output_embeddings = inner.can_generate, inner.get_output_embeddings

    def forward(self, input_ids, labels=None, **others):
        return self.inner(input_ids, labels=labels, **others)


@pytest.mark.parametrize("prepare", [patch, lambda model: model])
def test_a_wrapped_model_whether_patched_or_not(prepare):
    model = patch(Adapter(prepare(tiny())))
    assert model(IDS, labels=LABELS).logits is None
    assert_same_step(model, tiny())


def with_loss(loss):
    model = tiny()
    model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    return model


def test_a_loss_that_is_spelled_another_way():
    def loss(logits, labels):
        rows = (-2 * (logits * 0.3).tanh())[..., :-1, :].contiguous()
        criterion = torch.nn.CrossEntropyLoss(torch.linspace(1, 2, CLASSES), label_smoothing=0.1)
        return criterion(rows.view(-1, rows.size(-1)), labels[:, 1:].reshape(-1))

    assert_same_step(patch(with_loss(loss)), with_loss(loss))


def with_head(head):
    model = tiny()
    model.lm_head = head
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "no Hugging Face causal LM"),
        (lambda: tiny().model, "no Hugging Face causal LM"),
        (lambda: tiny().to("meta"), "on the CPU"),
        (lambda: tiny().double(), "in float32"),
        (lambda: with_head(torch.nn.Sequential(torch.nn.Linear(16, CLASSES))), "plain nn.Linear"),
        (lambda: with_loss(lambda logits, _: logits + 1), "an addition"),
        (lambda: with_loss(lambda logits, _: logits * torch.ones(CLASSES)), "a factor"),
        (lambda: with_loss(lambda logits, _: logits[..., :5]), "a choice of classes"),
        (lambda: with_loss(lambda logits, _: logits.clamp(-1, 1)), "clamp"),
        (lambda: with_loss(lambda logits, _: torch.logsumexp(logits, -1)), "logsumexp"),
        (lambda: with_loss(lambda logits, labels: F.cross_entropy(logits, labels)), "another axis"),
        (lambda: with_loss(lambda *_: None), "gives no loss"),
    ],
)
def test_a_model_that_cannot_be_patched_is_left_as_it_was(make, message):
    model = make()
    with pytest.raises(opfuse.OpfuseError, match=f"cannot patch .*{message}"):
        patch(model)
    assert "forward" not in vars(model)
    assert all(each.training for each in model.modules())
